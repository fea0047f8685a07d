//! Data as people save it gives the same run as clean data, and a bad row is named before training starts.

use std::fs;
use std::io::Write;

use serde_json::json;

use crate::fixtures::*;

const ROWS: [(&str, &str); 4] =
    [("the work, é", "red"), ("say \"so\"; or\nnot", "green"), ("license", "blue"), ("you", "red")];
const FLAGS: &str = "--steps 3 --batch-size 3 --no-shuffle";

fn table(separator: &str) -> String {
    let row = |(text, label): (&str, &str)| format!("\"{}\"{separator}{label}\n", text.replace('"', "\"\""));
    format!("text{separator}label\n") + &String::from_iter(ROWS.map(row))
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn losses_on(workspace: &Workspace, name: &str, bytes: &[u8], flags: &str) -> Vec<f64> {
    workspace.write(name, bytes);
    workspace.losses(&format!("--data {name} {flags}"))
}

#[test]
fn a_table_gives_the_same_run_however_it_was_saved() {
    let workspace = Workspace::new("roberta");
    let clean = table(",");
    let want = losses_on(&workspace, "a.csv", clean.as_bytes(), FLAGS);
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(clean.as_bytes()).unwrap();
    let lines = String::from_iter(
        ROWS.map(|(text, label)| json!({"Text": text, "label": label, "id": [1]}).to_string() + "\r\n\n"),
    );
    let variants: [(&str, Vec<u8>); 14] = [
        ("a.csv", table(";").into()),
        ("a.TSV", table("\t").into()),
        ("a.txt", utf16(&table("\t").replace('\n', "\r\n"))),
        ("a.csv", format!("\u{feff}{clean}").into()),
        ("a.csv", clean.replace('\n', "\r").into()),
        ("a.csv", clean.replace("text,label", " Text ,\"LABEL\"").into()),
        ("a.csv", format!("Reviews, by text; \"all\" of them\n\n,\n{clean}").into()),
        ("a.csv", format!("sep=;\n{}", table(";")).into()),
        ("a.csv", clean.replace("red\n", "red\n\n,\n ,,\n").into()),
        ("a.csv", clean.replace("green\n", "green,,\ntext,label\n").replace("blue", " Blue ").into()),
        ("a.csv", clean.trim_end().into()),
        ("a.csv", clean.replace("red", "0").replace("green", "1.0").replace("blue", "2").into()),
        ("a.csv.gz", zipped.finish().unwrap()),
        ("a.jsonl", format!("\u{feff}{lines}").into()),
    ];
    for (name, bytes) in variants {
        assert_eq!(losses_on(&workspace, name, &bytes, FLAGS), want, "{}", String::from_utf8_lossy(&bytes));
    }
    let renamed = clean.replace("text,label", "review,stars");
    assert_eq!(
        losses_on(
            &workspace,
            "a.csv",
            renamed.as_bytes(),
            &format!("{FLAGS} --text-column review --label-column Stars")
        ),
        want
    );
}

#[test]
fn parquet_gives_the_same_run_or_names_its_feature() {
    let workspace = Workspace::new("bert");
    let flags = format!("--data data/classes.parquet {FLAGS}");
    if cfg!(feature = "parquet") {
        assert_eq!(workspace.losses(&flags), workspace.losses(&flags.replace("parquet", "csv")));
        workspace.write("data/classes.parquet", &fs::read(fixture("data/classes.parquet")).unwrap()[..300]);
        assert_has(workspace.refusal(&format!("finetune model --out other {flags}")), "classes.parquet: ");
    } else {
        assert_has(workspace.refusal(&format!("finetune model --out out {flags}")), "cargo feature `parquet`");
    }
}

#[test]
fn plain_text_gives_the_tokens_of_the_whole_however_it_was_saved() {
    let workspace = Workspace::new("gpt2");
    let text = "où est la\n\n fin? 漢字 ".repeat(9000);
    let count = workspace.pretrained().tokenizer().unwrap().ids(&text).unwrap().len();
    let flags = "--steps 2 --context 7";
    let want = losses_on(&workspace, "a.txt", text.as_bytes(), flags);
    assert_has(
        workspace.refusal("finetune model --out out --data a.txt --context 8"),
        &format!("its data had {count} tokens "),
    );
    for bytes in [utf16(&text.replace('\n', "\r\n")), format!("\u{feff}{}", text.replace('\n', "\r")).into()] {
        assert_eq!(losses_on(&workspace, "a.txt", &bytes, flags), want);
    }
}

#[test]
fn a_bad_row_is_named_by_its_file_and_line() {
    let classifier = Workspace::new("bert");
    let ranker = Workspace::new("bert-ranker");
    let decoder = Workspace::new("llama");
    let answered = r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}"#;
    let unanswered = format!("{answered}\n{}", answered.replace("assistant", "Assistant"));
    let in_parts = answered.replace("\"b\"", "[\"b\"]");
    let refusals: [(&Workspace, &str, &[u8], &str); 33] = [
        (&classifier, "a.tsv", b"text\tlabel\n\" a\tred\n5\"\tblue\n", "line 2: quotes join lines"),
        (&classifier, "a.csv", b"text,Text Pair,label\na,b,red\nTotal,,red\n", "line 3: the second text is empty"),
        (&ranker, "a.csv", b"text,label\na,0\nb,1\nc,l\n", "line 4: the label \"l\" is the only one that is no number"),
        (&decoder, "a.txt", answered.as_bytes(), "its first line is a JSON object"),
        (
            &decoder,
            "a.jsonl",
            br#"{"messages": [{"role": "user", "content": "a"}]}"#,
            "line 1: no message has the role",
        ),
        (&classifier, "a.csv", b"text,label\r\n\r\n\"a\r\nb\",red\r\nc\r\n", "a.csv, line 5: the label is missing"),
        (&classifier, "a.csv", b"text,label\na,red\nb,#N/A\n", "line 3: the label is missing"),
        (&classifier, "a.csv", b"text,label\na,red\n,red\n", "line 3: the text is empty"),
        (&classifier, "a.csv", b"text,label\na,red\nb, c,red\n", "line 3: it has 3 cells, but the header has 2"),
        (&classifier, "a.tsv", b"label\ttext\nred\t\"a\nblue\tb\n", "line 2: a quote opens a cell"),
        (&classifier, "a.csv", b"text,label\n\"a\" b,red\n", "line 2: a quote opens a cell"),
        (&classifier, "a.csv", b"text,label\na,red\n\xe9,red\n", "line 3: it is not UTF-8"),
        (
            &classifier,
            "a.csv",
            b"text,label\na,red\nb,gren\n",
            "line 3: the label \"gren\" is not one of the model's 3",
        ),
        (
            &classifier,
            "a.csv",
            b"text,label\na,ham\nb,spam\nc,Spam\n",
            "line 4: the label \"Spam\" is spelled \"spam\" at a.csv, line 3",
        ),
        (&classifier, "a.csv", b"text;label\na;0,5\n", "line 2: the label \"0,5\" may be a number"),
        (&classifier, "a.csv", b"text,label\na,$1.50\n", "line 2: the label \"$1.50\" may be a number"),
        (&classifier, "a.csv", b"text,label\na,12.5%\n", "line 2: the label \"12.5%\" may be a number"),
        (&classifier, "a.csv", b"text;label\na;1,234.5\n", "line 2: the label \"1,234.5\" may be a number"),
        (&classifier, "a.csv", "text;label\na;−1 234,50 €\n".as_bytes(), "may be a number"),
        (&classifier, "a.csv", b"text;label\na;1 234,5\n", "line 2: the label \"1 234,5\" may be a number"),
        (&classifier, "a.csv", b"text,label,Text\na,red,b\n", "line 1: the header has \"text\" 2 times"),
        (&classifier, "a.csv", b"review,label\na,red\n", "line 2: it has no \"text\""),
        (&classifier, "a.csv", b"a,red\nb,blue\n", "no header has any of"),
        (&decoder, "a.csv", b"Message,Channel\nhi,email\nping,text\nbye,phone\n", "may be the header or data"),
        (&ranker, "a.csv", b"text,label\na,0\nb,1\nc,inf\n", "line 4: the label \"inf\" is the only one"),
        (&classifier, "a.csv", b"text,label\n", "a.csv: it has no rows"),
        (&classifier, "a.xlsx", b"PK", "save its sheet as CSV"),
        (
            &decoder,
            "a.jsonl",
            b"{\"text\": \"a\"}\n\n{\"text\": \"b\"",
            "a.jsonl, line 3: each line must be one JSON object",
        ),
        (&decoder, "a.jsonl", b"{\"text\": null}", "line 1: \"text\" must be a string"),
        (&decoder, "a.json", b"[{\"text\": \"a\"}]", "line 1: it starts a JSON array"),
        (&decoder, "a.jsonl", unanswered.as_bytes(), "line 2: message 2 has the role \"Assistant\""),
        (&decoder, "a.jsonl", in_parts.as_bytes(), "line 1: the \"content\" of message 2 must be a string"),
        (&decoder, "a.txt", b"one two\nthree \xe9 four", "a.txt, line 2: it is not UTF-8"),
    ];
    for (workspace, name, bytes, cause) in refusals {
        workspace.write(name, bytes);
        assert_has(workspace.refusal(&format!("finetune model --out out --data {name}")), cause);
    }
    classifier.write("held.csv", "text,label\na,red\nb,black\n");
    let error = classifier.refusal("finetune model --out out --data data/classes.csv --validation held.csv");
    assert_has(error, "held.csv, line 3: the label \"black\"");
}

#[test]
fn a_head_is_kept_if_it_fits_the_labels_and_is_otherwise_new() {
    let outputs = |workspace: &Workspace, labels: &str, flags: &str| {
        workspace.write(
            "a.csv",
            String::from_iter(["label"].into_iter().chain(labels.split(' ')).map(|label| format!("text,{label}\n"))),
        );
        workspace.losses(&format!("--data a.csv --steps 1 --lr 0{flags}"));
        let [saved, original] = ["out", "model"].map(|folder| {
            let weights =
                consort::library::safetensors::load(workspace.path(folder).join("model.safetensors"), CPU).unwrap();
            weights["classifier.bias"].cast(consort::DType::F32).to_vec::<f32>().unwrap()
        });
        let names = consort::models::Pretrained::find(workspace.path("out")).unwrap().config().labels().unwrap();
        format!("{} {}", if saved == original { "kept" } else { "new" }, names.join(" "))
    };
    let named = Workspace::new("bert");
    assert_eq!(outputs(&named, "blue RED", ""), "kept red green blue");
    assert_eq!(outputs(&named, "blue red", " --new-head"), "new blue red");
    assert_eq!(outputs(&named, "spam ham eggs", ""), "new eggs ham spam");
    assert_eq!(outputs(&named, "10 9 -1", ""), "new -1 9 10");
    assert_eq!(outputs(&named, "0.5 7.25", ""), "new LABEL_0");
    assert_eq!(outputs(&named, "−0.5 −7.25", ""), "new LABEL_0");
    assert_eq!(outputs(&named, "50% $5", ""), "new $5 50%");
    assert_eq!(outputs(&named, "0.5% 3.25%", " --new-head"), "new 0.5% 3.25%");
    assert_eq!(outputs(&named, "the\u{301} th\u{e9} cafe\u{301}", ""), "new caf\u{e9} th\u{e9}");
    let accented = Workspace::new("bert")
        .changed("config.json", json!({"id2label": {"0": "the\u{301}", "1": "−1", "2": "0.5%"}, "label2id": null}));
    assert_eq!(outputs(&accented, "TH\u{c9} −1 -1 0.5%", ""), "kept the\u{301} −1 0.5%");
    let unnamed = named.changed("config.json", json!({"id2label": null, "label2id": null, "num_labels": 3}));
    assert_eq!(outputs(&unnamed, "spam ham eggs", ""), "kept eggs ham spam");
    assert_eq!(outputs(&unnamed, "3 1 2", ""), "kept 1 2 3");
    assert_eq!(outputs(&unnamed, "0 2", ""), "kept LABEL_0 LABEL_1 LABEL_2");
}

#[test]
fn prompts_and_completions_may_have_other_names_and_what_is_not_used_is_told_of() {
    let workspace = Workspace::new("llama");
    let rows = "the work,you may\na license,the use\nyou,of the work\n";
    let want = losses_on(&workspace, "a.csv", format!("prompt,completion\n{rows}").as_bytes(), FLAGS);
    let named = format!("{FLAGS} --prompt-column question --completion-column answer");
    assert_eq!(losses_on(&workspace, "a.csv", format!("Question,Answer\n{rows}").as_bytes(), &named), want);
    assert_has(workspace.refusal("finetune model --out other --data a.csv"), "--prompt-column");

    workspace.write("b.csv", "Reviews, May\ntext,Sentiment\nthe work,good\n");
    let told = stderr(&workspace.command("finetune model --out other --data b.csv --steps 1").output().unwrap());
    assert_has(&told, r#"the columns ["text"] are used, and ["Sentiment"] are not"#);
    assert_has(&told, "b.csv, line 3: the data starts here");
}

#[test]
fn rows_that_are_cut_or_left_out_are_told_of() {
    let workspace = Workspace::new("llama");
    let lines = [("a", "b"), ("a", "b c d e f g h"), ("a b c d e f g h", "i")];
    workspace.write(
        "a.jsonl",
        String::from_iter(
            lines.map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion}).to_string() + "\n"),
        ),
    );
    let told =
        stderr(&workspace.command("finetune model --out out --data a.jsonl --context 6 --steps 1").output().unwrap());
    ["1 of the rows had to be cut to 6 tokens", "1 of the rows had no token", "training on 2 rows"]
        .iter()
        .for_each(|note| assert_has(&told, note));
}

#[test]
fn a_folder_of_images_is_checked_before_training() {
    let workspace = Workspace::new("vit");
    let flags = "--data data/images --steps 3";
    let want = workspace.losses(flags);
    for litter in
        ["data/images/.DS_Store", "data/images/red/Thumbs.db", "data/images/red/._0.png", "data/images/red/notes.txt"]
    {
        workspace.write(litter, "litter");
    }
    assert_eq!(workspace.losses(flags), want);
    let augmented = workspace.losses(&format!("{flags} --augment"));
    assert!(augmented != want && augmented == workspace.losses(&format!("{flags} --augment")));

    let refusal = |data: &str| workspace.refusal(&format!("finetune model --out other --data {data}"));
    copy(&workspace.path("data/images"), &workspace.path("splits/train"));
    assert_has(refusal("splits"), "it is a split of the data");
    assert_has(refusal("data/images/red"), "in no class's folder");
    workspace.write("data/images/red/cut.png", &fs::read(workspace.path("data/images/red/0.png")).unwrap()[..90]);
    assert_has(refusal("data/images"), "cut.png: it cannot be read as an image");
}

#[test]
fn a_folder_that_macos_named_is_the_same_class() {
    let workspace = Workspace::new("vit");
    for (split, name) in [("mac", "cafe\u{301}"), ("linux", "caf\u{e9}")] {
        copy(&workspace.path("data/images"), &workspace.path(split));
        fs::rename(workspace.path(split).join("red"), workspace.path(split).join(name)).unwrap();
    }
    workspace.lines("finetune model --out out --data mac --validation linux --steps 1 --new-head");
    let names = consort::models::Pretrained::find(workspace.path("out")).unwrap().config().labels().unwrap();
    assert!(names.contains(&"caf\u{e9}".into()), "{names:?}");
}

#[test]
fn quotes_can_be_plain_characters() {
    let workspace = Workspace::new("bert");
    let want = losses_on(&workspace, "a.csv", b"text,label\n\"\"\"a\"\" b\",red\n\"5\"\"\",blue\n", FLAGS);
    assert_eq!(
        losses_on(&workspace, "a.tsv", b"text\tlabel\n\"a\" b\tred\n5\"\tblue\n", &format!("{FLAGS} --no-quoting")),
        want
    );
}
