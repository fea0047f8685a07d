//! The labels that the data has, and how they are matched to a model's outputs.

use std::collections::HashMap;

use icu_normalizer::ComposingNormalizerBorrowed;

use crate::models::config::placeholder_label;
use crate::models::errors::{at, invalid, require};
use crate::{Error, Result};

const MAX_CLASSES: usize = 100_000;
const MAX_LABEL_BYTES: usize = 1024;
/// What spreadsheets and data frames write for a value that is missing or has failed, in lower case.
const MISSING: [&str; 9] = ["", "n/a", "#n/a", "nan", "null", "#value!", "#ref!", "#name?", "#div/0!"];
/// What a spreadsheet writes beside a number that is formatted as a percentage or as money.
const UNITS: [char; 6] = ['%', '$', '€', '£', '¥', '₹'];
/// A message names no more labels than this.
const SHOWN: usize = 10;

/// One example's label.
#[derive(Clone, Copy, Default)]
pub(super) struct Label {
    /// Its number among the data's distinct labels.
    pub id: u32,
    /// Its value, if it is a number.
    pub number: f32,
}

/// Such as `2 labels, ["ham", "spam"]`.
pub(in crate::models::finetune) fn listed(labels: &[String]) -> String {
    let more = if labels.len() > SHOWN { " and more" } else { "" };
    format!("{} labels, {:?}{more}", labels.len(), &labels[..labels.len().min(SHOWN)])
}

/// The one spelling of a name that can be saved in several. Accents are composed, as in Unicode's NFC, because macOS
/// saves `é` as two characters. A number's minus sign, which some locales write as U+2212, becomes a hyphen.
fn normalized(name: &str) -> String {
    let with_hyphen = name.replace('−', "-");
    if with_hyphen.parse::<f64>().is_ok() {
        return with_hyphen;
    }
    ComposingNormalizerBorrowed::new_nfc().normalize(name).into()
}

/// Whether a name is a number that has a point or a comma, and is formatted for reading: `$1.50`, `12.5%` or `1 234,5`.
fn is_formatted_number(name: &str) -> bool {
    let is_formatting = |c: char| c == ',' || c.is_whitespace() || UNITS.contains(&c);
    let digits = name.replace(is_formatting, "").replace('.', "");
    name.contains(['.', ',']) && name.contains(is_formatting) && normalized(&digits).parse::<i128>().is_ok()
}

/// A label, and the first place that has it.
#[derive(Clone)]
struct Seen {
    name: String,
    place: String,
}

impl Seen {
    fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        at(&self.place, &invalid(format!("the label {:?} {cause}", self.name)))
    }
}

#[derive(Default)]
pub(in crate::models::finetune) struct Labels {
    distinct: Vec<Seen>,
    ids: HashMap<String, u32>,
    /// How many examples have each distinct label.
    counts: Vec<usize>,
    /// The first that is no number, the first number that is not whole, and the first past the limit of classes.
    first_word: Option<Seen>,
    first_fraction: Option<Seen>,
    first_extra: Option<Seen>,
}

impl Labels {
    /// Takes a cell. A whole number is the same label however it is written: `1`, `1.0`, `01`.
    pub(super) fn add_cell(&mut self, cell: &str, place: &dyn Fn() -> String) -> Result<Label> {
        let name = cell.trim();
        require!(!MISSING.contains(&name.to_lowercase().as_str()), "the label is missing: it is {name:?}");
        require!(name.len() <= MAX_LABEL_BYTES, "the label is longer than the limit of {MAX_LABEL_BYTES} bytes");
        let name = &*normalized(name);
        let has_decimal_comma = name.contains(',') && name.replacen(',', ".", 1).parse::<f64>().is_ok();
        require!(!has_decimal_comma, "the label {name:?} may be a number or two classes; write a number with a point");
        let seen = || Seen { name: name.into(), place: place() };
        let Some(number) = name.parse::<f64>().ok().filter(|&number| (number as f32).is_finite()) else {
            self.first_word.get_or_insert_with(seen);
            return Ok(self.add_normalized(name, place));
        };
        if number.fract() != 0.0 {
            self.first_fraction.get_or_insert_with(seen);
        }
        let whole = name.parse::<i128>().unwrap_or(number as i128).to_string();
        let name = if number.fract() == 0.0 { &whole } else { name };
        Ok(Label { number: number as f32, ..self.add_normalized(name, place) })
    }

    pub(super) fn add_name(&mut self, name: &str, place: &dyn Fn() -> String) -> Label {
        self.add_normalized(&normalized(name), place)
    }

    fn add_normalized(&mut self, name: &str, place: &dyn Fn() -> String) -> Label {
        let seen = || Seen { name: name.into(), place: place() };
        if self.distinct.len() < MAX_CLASSES && !self.ids.contains_key(name) {
            self.ids.insert(name.into(), self.distinct.len() as u32);
            self.distinct.push(seen());
            self.counts.push(0);
        }
        let id = self.ids.get(name).copied();
        match id {
            Some(id) => self.counts[id as usize] += 1,
            None => _ = self.first_extra.get_or_insert_with(seen),
        }
        Label { id: id.unwrap_or(0), number: f32::NAN }
    }

    /// The names for a model's outputs, if its head fits these labels.
    ///
    /// # Errors
    ///
    /// If only some of the labels of texts are the model's, which is more likely a typing mistake than a new task.
    pub(in crate::models::finetune) fn for_kept_head(
        &self,
        outputs: &[String],
        are_images: bool,
    ) -> Result<Option<Vec<String>>> {
        if outputs.len() == 1 {
            return Ok((self.first_word.is_none() && !are_images).then(|| outputs.to_vec()));
        }
        let matcher = Matcher::new(outputs);
        let are_unnamed = outputs.iter().enumerate().all(|(id, name)| *name == placeholder_label(id));
        let are_as_many = outputs.len() == self.distinct.len();
        // Folders that are called 0 to 9 hold digits, and not the first ten classes of ImageNet.
        let takes_ids = !are_images || are_unnamed || are_as_many;
        let is_known =
            |seen: &&Seen| matcher.by_name(&seen.name).or(matcher.by_id(&seen.name).filter(|_| takes_ids)).is_some();
        let known = self.distinct.iter().filter(is_known).count();
        if known == self.distinct.len() {
            return Ok(Some(outputs.to_vec()));
        }
        if are_unnamed && are_as_many && self.first_fraction.is_none() && (known == 0 || self.count_from_one()) {
            return self.for_new_head().map(Some);
        }
        match self.distinct.iter().find(|seen| !is_known(seen)).filter(|_| known > 0 && !are_images) {
            Some(seen) => Err(seen.refuse(format!("{}; correct it, or pass --new-head", matcher.is_not_one()))),
            None => Ok(None),
        }
    }

    /// Refuses a label that is more likely a mistake than a class: a formatted number, or one word among numbers.
    pub(in crate::models::finetune) fn refuse_doubtful_classes(&self) -> Result<()> {
        if let Some(seen) = self.distinct.iter().find(|seen| is_formatted_number(&seen.name)) {
            let remedy = "write a number with only digits and a point, or pass --new-head to learn classes";
            return Err(seen.refuse(format!("may be a number or a class; {remedy}")));
        }
        let words = self.distinct.iter().filter(|seen| !seen.name.parse::<f32>().is_ok_and(f32::is_finite)).count();
        match self.first_word.as_ref().filter(|_| words == 1 && self.distinct.len() > 2) {
            Some(word) => Err(word.refuse("is the only one that is no number; correct it, or pass --new-head")),
            None => Ok(()),
        }
    }

    pub(in crate::models::finetune) fn reason_for_one_output(&self) -> Option<String> {
        let Seen { name, place } = self.first_fraction.as_ref()?;
        Some(format!("with one output, since some labels are fractions, such as {name} at {place}"))
    }

    /// What the user should check: numbers that are taken for named outputs, or a class that may be a typing mistake.
    pub(in crate::models::finetune) fn doubt(&self, outputs: &[String], are_images: bool) -> Option<String> {
        let matcher = Matcher::new(outputs);
        let as_id = |seen: &Seen| matcher.by_id(&seen.name).filter(|_| matcher.by_name(&seen.name).is_none());
        if outputs.len() == 1 {
            return None;
        }
        if let Some(id) = self.distinct.iter().find_map(as_id).filter(|&id| outputs[id] != placeholder_label(id)) {
            return Some(format!(
                "the labels are taken as the numbers of the model's own, so {id} is {:?}",
                outputs[id]
            ));
        }
        if !are_images && self.counts.len() > 4 && self.counts.iter().all(|&count| count == 1) {
            return Some(
                "no two examples share a label. To learn numbers, write them with no unit; to learn answers, pass \
                 --prompt-column and --completion-column"
                    .into(),
            );
        }
        let usual = self.counts.iter().sum::<usize>() / self.counts.len().max(1);
        let (Seen { name, place }, _) =
            self.distinct.iter().zip(&self.counts).find(|&(_, &count)| count == 1 && usual >= 20)?;
        Some(format!("{place}: no other example has the label {name:?}"))
    }

    /// Whether the labels are 1, 2, 3 and so on, as stars in a review are.
    fn count_from_one(&self) -> bool {
        (1..=self.distinct.len()).all(|id| self.ids.contains_key(&id.to_string()))
    }

    /// The names of the outputs of a head that is made for these labels: one if some are fractions, or else all in order.
    pub(in crate::models::finetune) fn for_new_head(&self) -> Result<Vec<String>> {
        if self.first_fraction.is_some() && self.first_word.is_none() {
            return Ok(vec![placeholder_label(0)]);
        }
        if let Some((word, fraction)) = self.first_word.as_ref().zip(self.first_fraction.as_ref()) {
            return Err(word.refuse(format!("is no number, but {:?} is one, at {}", fraction.name, fraction.place)));
        }
        let mut spellings = HashMap::new();
        for seen in self.distinct.iter().filter(|seen| seen.name.chars().count() > 1) {
            if let Some(other) = spellings.insert(seen.name.to_lowercase(), seen) {
                return Err(seen.refuse(format!("is spelled {:?} at {}; spell the two alike", other.name, other.place)));
            }
        }
        if let [only] = &self.distinct[..] {
            return Err(only.refuse("is the only one, and classifying needs at least two"));
        }
        let mut names: Vec<String> = self.distinct.iter().map(|seen| seen.name.clone()).collect();
        names.sort_by_cached_key(|name| (name.parse::<i128>().ok(), name.clone()));
        Ok(names)
    }

    pub(super) fn require_numbers(&self) -> Result<()> {
        self.first_word.as_ref().map_or(Ok(()), |word| Err(word.refuse("is no number, and the model has one output")))
    }

    /// For each distinct label, the model's output.
    pub(super) fn classes(&self, outputs: &[String], takes_ids: bool) -> Result<Vec<i64>> {
        if let Some(extra) = &self.first_extra {
            return Err(extra.refuse(format!("is past the limit of {MAX_CLASSES} classes")));
        }
        let matcher = Matcher::new(outputs);
        let class = |seen: &Seen| {
            let class = matcher.by_name(&seen.name).or(matcher.by_id(&seen.name).filter(|_| takes_ids));
            class.map(|class| class as i64).ok_or_else(|| seen.refuse(matcher.is_not_one()))
        };
        self.distinct.iter().map(class).collect()
    }
}

/// Finds labels among a model's outputs.
struct Matcher<'a> {
    outputs: &'a [String],
    exact: HashMap<String, usize>,
    /// In lower case. A name that two outputs then share has none.
    folded: HashMap<String, Option<usize>>,
    /// If an output is called by a number, a number in the data is a name and not an id.
    has_numbers: bool,
}

impl<'a> Matcher<'a> {
    fn new(outputs: &'a [String]) -> Self {
        let names: Vec<String> = outputs.iter().map(|name| normalized(name)).collect();
        let mut folded = HashMap::new();
        for (id, name) in names.iter().enumerate() {
            folded.entry(name.to_lowercase()).and_modify(|own| *own = None).or_insert(Some(id));
        }
        let has_numbers = names.iter().any(|name| name.parse::<i128>().is_ok());
        Self { outputs, exact: names.into_iter().zip(0..).collect(), folded, has_numbers }
    }

    fn by_name(&self, label: &str) -> Option<usize> {
        self.exact.get(label).copied().or_else(|| *self.folded.get(&label.to_lowercase())?)
    }

    fn by_id(&self, label: &str) -> Option<usize> {
        label.parse().ok().filter(|&id| id < self.outputs.len() && !self.has_numbers)
    }

    fn is_not_one(&self) -> String {
        format!("is not one of the model's {}", listed(self.outputs))
    }
}
