//! The run's folder: making sure before training that it can take the result, and writing that.

use std::fs;
use std::path::Path;

use super::FineTune;
use super::report::note;
use super::trained::Trained;
use crate::Result;
use crate::models::errors::in_file;
use crate::models::formats::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHECKPOINT, CONFIG, WEIGHTS};
use crate::models::{Pretrained, files, lora};

pub(super) struct Output {
    /// They are fetched before training, which may take days.
    companions: Vec<(&'static str, String)>,
}

pub(super) fn is_same_place(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

impl Output {
    pub(super) fn prepare(run: &FineTune, pretrained: &Pretrained) -> Result<Self> {
        let out = &run.out;
        let companions = pretrained.companion_texts()?;
        if [&pretrained.files().path().join("."), &run.model].iter().any(|own| is_same_place(own, out)) {
            return Err(in_file(out, "this is the pretrained model's folder; name another with --out"));
        }
        if run
            .data
            .iter()
            .chain(&run.validation)
            .any(|data| data.is_dir() && out.ancestors().any(|own| is_same_place(own, data)))
        {
            return Err(in_file(
                out,
                "it lies in the folder of images, where it would pass for a class; name another with --out",
            ));
        }
        let mut names = [CONFIG, WEIGHTS, ADAPTER_CONFIG, ADAPTER_WEIGHTS]
            .into_iter()
            .chain(companions.iter().map(|(name, _)| *name));
        if let Some(name) = names.find(|name| out.join(name).exists()).filter(|_| !out.join(CHECKPOINT).exists()) {
            return Err(in_file(
                out,
                format!("it holds a {name} that would be overwritten; name another folder with --out"),
            ));
        }
        fs::create_dir_all(out).and_then(|()| tempfile::tempfile_in(out)).map_err(|cause| in_file(out, cause))?;
        Ok(Self { companions })
    }

    /// Only rank 0 writes.
    pub(super) fn write(&self, run: &FineTune, model: &Trained, steps: u64) -> Result<()> {
        if run.cluster.rank() > 0 {
            return Ok(());
        }
        let mut model = model.clone();
        if run.merge {
            lora::merge_lazily(model.model_mut());
        }
        // This run may have ended before with or without --merge. The checkpoint can give those files again.
        let has_adapter = model.model().settings().lora.is_some();
        for name in if has_adapter { [CONFIG, WEIGHTS] } else { [ADAPTER_CONFIG, ADAPTER_WEIGHTS] } {
            let stale = run.out.join(name);
            stale.exists().then(|| fs::remove_file(&stale)).transpose().map_err(|cause| in_file(&stale, cause))?;
        }
        model.save(&run.out)?;
        self.companions.iter().try_for_each(|(name, text)| files::write(&run.out.join(name), text))?;
        note(run, &format!("wrote {} at step {steps}", run.out.display()));
        Ok(())
    }
}
