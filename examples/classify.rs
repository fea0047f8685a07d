//! Fine-tunes DistilBERT on a CSV file with the columns `text` and `label`, and classifies a text with the result.
//!
//!     cargo run --release --example classify -- reviews.csv "A fine film"

use consort::Device;
use consort::models::{FineTune, Pretrained, TextClassifier};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, data, text] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a CSV file, and a text to classify".into());
    };
    let device: Device = "auto".parse()?;

    let mut run = FineTune::new("distilbert/distilbert-base-uncased", data, "classifier");
    run.devices = vec![device];
    run.epochs = 2;
    run.run()?;

    let pretrained = Pretrained::find("classifier")?;
    let model: TextClassifier = pretrained.load(device)?;
    let tokens = pretrained.tokenizer()?.batch(&[text], device)?;
    let probabilities = model.logits(&tokens)?.softmax(1).to_vec::<f32>()?;
    for (label, probability) in pretrained.config().labels()?.iter().zip(probabilities) {
        println!("{label}: {probability:.3}");
    }
    Ok(())
}
