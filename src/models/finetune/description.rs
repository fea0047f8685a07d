//! What a checkpoint keeps of its run, so that another run does not go on from it by mistake.

use std::path::Path;

use super::FineTune;
use super::output::is_same_place;

/// It is stored as text, with a line for each field.
pub(super) struct Description {
    /// The weights that the run starts from, and its adapter.
    pub model: String,
    pub data: String,
    pub batch_size: String,
    /// The flags that may change while a run is unfinished.
    pub settings: String,
}

/// How a checkpoint's run differs.
pub(super) enum Difference {
    /// It is another run, for this reason.
    OtherRun(String),
    /// It had these settings.
    Settings(String),
}

impl Description {
    pub(super) fn new(run: &FineTune, model: String, data: String) -> Self {
        let FineTune { learning_rate, schedule, warmup, weight_decay, dtype, .. } = run;
        let mut settings = format!("--dtype {dtype}");
        if run.optimizer.is_none() {
            let schedule = format!("{schedule:?}").to_lowercase();
            let clip_norm = run.clip_norm.unwrap_or(0.0);
            settings += &format!(" --lr {learning_rate} --schedule {schedule} --warmup {warmup}");
            settings += &format!(" --weight-decay {weight_decay} --clip-norm {clip_norm}");
        }
        let switches = [
            (!run.dropout, " --no-dropout"),
            (run.augment, " --augment"),
            (run.freeze_batch_norm, " --freeze-batch-norm"),
        ];
        settings.extend(switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, flag)| flag));
        Self { model, data, batch_size: run.batch_size.to_string(), settings }
    }

    pub(super) fn text(&self) -> String {
        [&self.model, &self.data, &self.batch_size, &self.settings].map(String::as_str).join("\n")
    }

    pub(super) fn compare(&self, saved: &str, run: &FineTune) -> Option<Difference> {
        let [model, data, batch_size, settings] = saved.split('\n').collect::<Vec<_>>()[..] else {
            // The first release's example wrote one line, with the model as it had been named.
            let name =
                saved.strip_suffix(&format!(" on {} in batches of {}", self.data, self.batch_size)).map(Path::new);
            let is_same = name.is_some_and(|name| name == run.model || is_same_place(name, &run.model));
            return (!is_same).then(|| Difference::OtherRun(format!("it is of {saved}")));
        };
        let fields = [
            ("it started from", model, &self.model),
            ("its data had", data, &self.data),
            ("its --batch-size was", batch_size, &self.batch_size),
        ];
        match fields.into_iter().find(|(_, then, now)| then != now) {
            Some((what, then, now)) => Some(Difference::OtherRun(format!("{what} {then}, and not {now}"))),
            None => (settings != self.settings).then(|| Difference::Settings(settings.into())),
        }
    }
}
