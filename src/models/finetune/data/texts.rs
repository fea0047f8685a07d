//! From the rows of a file to tokenized examples, for each task.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use flate2::Crc;

use super::row::{self, Form, Row};
use super::spool::SpoolWriter;
use super::{Data, Examples, Label, Labels, plain_text};
use crate::Result;
use crate::models::errors::{at, in_file, invalid, require};
use crate::models::finetune::report::note;
use crate::models::{Chat, Encoding, FineTune, Pretrained, Task, Tokenizer};

pub(super) struct TextReader<'a> {
    pub task: Task,
    run: &'a FineTune,
    tokenizer: Tokenizer,
    /// The same, which cuts texts to the context.
    truncating: Tokenizer,
    context: usize,
    vocabulary: usize,
    /// The token that is put at the end of a document or a completion.
    end: Option<u32>,
}

/// The names of the columns.
struct Columns<'a> {
    text: &'a str,
    pair: &'a str,
    label: &'a str,
    prompt: &'a str,
    completion: &'a str,
    quoting: bool,
}

impl<'a> Columns<'a> {
    fn of(run: &'a FineTune) -> Self {
        Self {
            text: run.text_column.as_deref().unwrap_or("text"),
            pair: run.pair_column.as_deref().unwrap_or("text_pair"),
            label: run.label_column.as_deref().unwrap_or("label"),
            prompt: run.prompt_column.as_deref().unwrap_or("prompt"),
            completion: run.completion_column.as_deref().unwrap_or("completion"),
            quoting: run.quoting,
        }
    }

    fn rows(&self, path: &Path) -> Result<row::RowIterator> {
        let mut names = vec![self.text, self.label, self.pair, self.prompt, self.completion, "messages"];
        let mut seen = std::collections::HashSet::new();
        names.retain(|name| seen.insert(name.to_lowercase()));
        row::rows(path, &names, self.quoting)
    }
}

/// What a row holds for a language model.
enum Content {
    Chat,
    Completion,
    Document,
}

/// What has been read so far.
struct Gathered {
    spool: SpoolWriter,
    labels: Labels,
    /// Of the cells that are used, and not of their tokens, into which a chat template may put the date.
    checksum: Crc,
    tokens: usize,
    /// How many rows were cut to the context, and how many had no token to learn.
    cut: usize,
    left_out: usize,
}

fn task_of(run: &FineTune, pretrained: &Pretrained) -> Result<Task> {
    if let Some(task) = run.task {
        return Ok(task);
    }
    if run.names_completions() {
        return Ok(Task::LanguageModeling);
    }
    let columns = Columns::of(run);
    let has_labels = || {
        // A pipe cannot be read twice.
        let has_rows = !run.plain_text && run.data[0].is_file() && Form::of(&run.data[0])? != Form::PlainText;
        let first = has_rows.then(|| columns.rows(&run.data[0])).transpose()?;
        let first = first.and_then(|mut rows| rows.next()).transpose()?;
        Ok::<_, crate::Error>(first.is_some_and(|row| row.has(columns.label) && row.has(columns.text)))
    };
    let is_asked_for = run.label_column.is_some() || run.pair_column.is_some() || run.new_head;
    let classifies =
        is_asked_for || !pretrained.config().family.is_decoder() || pretrained.has_classifier()? || has_labels()?;
    Ok(if classifies { Task::Classification } else { Task::LanguageModeling })
}

impl<'a> TextReader<'a> {
    pub(super) fn new(run: &'a FineTune, pretrained: &Pretrained, context: usize) -> Result<Self> {
        let tokenizer = pretrained.tokenizer()?;
        let context =
            if run.context.is_some() { context } else { tokenizer.max_length().unwrap_or(context).min(context) };
        let config = pretrained.config();
        let own_end = &config.json["eos_token_id"];
        Ok(Self {
            task: task_of(run, pretrained)?,
            run,
            truncating: tokenizer.clone().truncating(context).map_err(|cause| at("--context", &cause))?,
            context,
            vocabulary: config.size("vocab_size")?,
            end: tokenizer.end_token().or(own_end.as_u64().or(own_end[0].as_u64()).map(|id| id as u32)),
            tokenizer,
        })
    }

    pub(super) fn read(&self, paths: &[PathBuf]) -> Result<Data> {
        let spool = SpoolWriter::new(&self.run.out)?;
        let mut gathered =
            Gathered { spool, labels: Labels::default(), checksum: Crc::new(), tokens: 0, cut: 0, left_out: 0 };
        let form_of = |path: &PathBuf| if self.run.plain_text { Ok(Form::PlainText) } else { Form::of(path) };
        let forms = paths.iter().map(form_of).collect::<Result<Vec<_>>>()?;
        let names_columns = self.run.text_column.is_some() || self.run.names_completions();
        let is_plain = self.task == Task::LanguageModeling && !names_columns && forms.contains(&Form::PlainText);
        let counted = if is_plain {
            require!(
                forms.iter().all(|&form| form == Form::PlainText),
                "plain text cannot be mixed with files of rows"
            );
            format!("{} tokens", self.read_plain(paths, &mut gathered)?)
        } else {
            paths.iter().try_for_each(|path| self.read_rows(path, &mut gathered))?;
            format!("{} examples", gathered.spool.len())
        };

        let Gathered { spool, labels, checksum, tokens, cut, left_out } = gathered;
        let context = self.context;
        if spool.len() == 0 {
            let cause = if left_out > 0 {
                format!("no row has a token to learn within --context {context}")
            } else {
                "it has no rows".into()
            };
            return Err(in_file(&paths[0], cause));
        }
        let files = paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
        if cut > 0 {
            note(self.run, &format!("{files}: {cut} of the rows had to be cut to {context} tokens; see --context"));
        }
        if left_out > 0 {
            note(
                self.run,
                &format!(
                    "{files}: {left_out} of the rows had no token to learn within {context}, and will not be used"
                ),
            );
        }
        let fingerprint = format!("{counted} with checksum {:08x}, in rows of {context}", checksum.sum());
        let summary = format!("{} rows with {tokens} tokens", spool.len());
        Ok(Data::new(Examples::Texts(spool.finish()?), labels, fingerprint, summary))
    }

    /// Consecutive rows of the context's length. The tokens that are left over are not used. Returns how many there are in all.
    fn read_plain(&self, paths: &[PathBuf], gathered: &mut Gathered) -> Result<usize> {
        let mut rest = Vec::new();
        let mut count = 0;
        for path in paths {
            plain_text::tokenize(path, &self.tokenizer, self.run.plain_text, &mut |ids| {
                ids.iter().for_each(|id| gathered.checksum.update(&id.to_le_bytes()));
                count += ids.len();
                rest.extend(ids);
                let whole: Vec<u32> = rest.drain(..rest.len() - rest.len() % self.context).collect();
                let kept = whole
                    .chunks(self.context)
                    .try_for_each(|ids| self.keep(&ids.to_vec().into(), Label::default(), gathered));
                kept.map_err(|cause| at(path.display(), &cause))
            })?;
        }
        if count < self.context {
            if self.run.context.is_some() || count < 2 {
                return Err(in_file(
                    &paths[0],
                    format!("its {count} tokens do not fill one row of --context {}", self.context),
                ));
            }
            self.keep(&rest.into(), Label::default(), gathered)?;
        }
        Ok(count)
    }

    fn read_rows(&self, path: &Path, gathered: &mut Gathered) -> Result<()> {
        let columns = Columns::of(self.run);
        let mut first = None;
        let mut used = BTreeSet::new();
        for row in columns.rows(path)? {
            let row = row?;
            let place = || row::place(path, row.number);
            let added = match self.task {
                Task::Classification => self.add_labeled(&row, &columns, &place, gathered),
                Task::LanguageModeling => self.add_language(&row, &columns, gathered),
            };
            added.map_err(|cause| at(place(), &cause))?;
            used.extend(self.used_columns(&row, &columns));
            first.get_or_insert(row);
        }
        if let Some(first) = first {
            self.note_what_is_left_out(path, &first, &Vec::from_iter(used));
        }
        Ok(())
    }

    fn used_columns<'c>(&self, row: &Row, columns: &Columns<'c>) -> Vec<&'c str> {
        let mut used = match (self.task, self.content_of(row, columns)) {
            (Task::Classification, _) => vec![columns.text, columns.pair, columns.label],
            (_, Content::Chat) => vec!["messages", "tools"],
            (_, Content::Completion) => vec![columns.prompt, columns.completion],
            (_, Content::Document) => vec![columns.text],
        };
        used.retain(|column| row.has(column));
        used
    }

    /// Tells of columns that are not used and of lines above the first row, either of which may be a mistake.
    fn note_what_is_left_out(&self, path: &Path, first: &Row, used: &[&str]) {
        let unused = first.others(used);
        if !unused.is_empty() {
            let unused = format!("{unused:?}");
            note(self.run, &format!("{}: the columns {used:?} are used, and {unused:.200} are not", path.display()));
        }
        if first.number > 2 {
            note(self.run, &format!("{}: the data starts here", row::place(path, first.number)));
        }
    }

    fn content_of(&self, row: &Row, columns: &Columns) -> Content {
        let has_prompt_alone = row.has_value(columns.prompt) && !row.has_value(columns.text);
        if self.run.text_column.is_some() {
            Content::Document
        } else if self.run.names_completions() {
            Content::Completion
        } else if row.has_value("messages") {
            Content::Chat
        } else if row.has_value(columns.completion) || has_prompt_alone {
            Content::Completion
        } else {
            Content::Document
        }
    }

    fn add_labeled(
        &self,
        row: &Row,
        columns: &Columns,
        place: &dyn Fn() -> String,
        gathered: &mut Gathered,
    ) -> Result<()> {
        let text = gathered.used(row.text(columns.text)?);
        require!(!text.trim().is_empty(), "the text is empty");
        let encoding = if self.run.pair_column.is_some() || row.has(columns.pair) {
            let second = gathered.used(row.text(columns.pair)?);
            require!(!second.trim().is_empty(), "the second text is empty");
            self.truncating.encode_pair(&text, &second)?
        } else {
            self.truncating.encode(&text)?
        };
        require!(!encoding.ids.is_empty(), "the text has no tokens");
        let label = gathered.used(row.text(columns.label)?);
        let label = gathered.labels.add_cell(&label, place)?;
        self.keep(&encoding, label, gathered)
    }

    fn add_language(&self, row: &Row, columns: &Columns, gathered: &mut Gathered) -> Result<()> {
        let examples = match self.content_of(row, columns) {
            Content::Chat => {
                let tools = if row.has_value("tools") { gathered.used(row.json("tools")?) } else { "".into() };
                let tools = if tools.trim().is_empty() { "null" } else { &tools };
                let json = format!(r#"{{"messages": {}, "tools": {tools}}}"#, gathered.used(row.json("messages")?));
                let chat: Chat =
                    serde_json::from_str(&json).map_err(|_| invalid("\"messages\" must be a JSON list of objects"))?;
                let encoding = self.truncating.encode_chat(&chat)?;
                require!(encoding.cut > 0 || encoding.counted.contains(&true), "no message has the role \"assistant\"");
                vec![encoding]
            }
            Content::Completion => {
                let prompt = gathered.used(row.text(columns.prompt)?);
                let completion = gathered.used(row.text(columns.completion)?);
                require!(!completion.is_empty(), "the completion is empty");
                vec![self.tokenizer.encode_completion(&prompt, &completion, self.end)?.cut_to(self.context)]
            }
            Content::Document => {
                let text = gathered.used(row.text(columns.text)?);
                let ids = if text.trim().is_empty() {
                    Vec::new()
                } else {
                    self.tokenizer.encode_completion("", &text, self.end)?.ids
                };
                ids.chunks(self.context).map(|ids| ids.to_vec().into()).collect()
            }
        };
        let can_be_learned =
            |text: &&Encoding| (1..text.ids.len()).any(|place| text.counted.get(place) != Some(&false));
        gathered.left_out += usize::from(!examples.iter().any(|text| can_be_learned(&text)));
        examples.iter().filter(can_be_learned).try_for_each(|text| self.keep(text, Label::default(), gathered))
    }

    fn keep(&self, text: &Encoding, label: Label, gathered: &mut Gathered) -> Result<()> {
        if let Some(id) = text.ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            return Err(invalid(format!("the text has the token {id}, but the model has only {}", self.vocabulary)));
        }
        gathered.tokens += text.ids.len();
        gathered.cut += usize::from(text.cut > 0);
        gathered.spool.push(text, label)
    }
}

impl Gathered {
    /// Adds a cell to the checksum.
    fn used<T: AsRef<str>>(&mut self, cell: T) -> T {
        self.checksum.update(cell.as_ref().as_bytes());
        self.checksum.update(&[0]);
        cell
    }
}
