//! The angles of rotary position embedding, with transformers' ways of stretching them over a longer context.

use std::borrow::Cow;
use std::f64::consts::TAU;

use serde_json::{Value, json};

use crate::models::Config;
use crate::models::config::{MAX_SIZE, refuse_unless, setting};
use crate::models::errors::{invalid, require};
use crate::{DType, Device, Result, Tensor};

#[derive(Clone, Debug)]
pub(in crate::models) struct Rope {
    base: f64,
    /// The angle that each pair of a head's features turns by, from one position to the next.
    frequencies: Vec<f32>,
    /// What the cosines and the sines are multiplied by.
    amplitude: f32,
    /// With dynamic scaling: its factor, and the length from which it applies.
    dynamic: Option<(f64, usize)>,
    /// The most positions.
    pub context: usize,
}

fn frequencies(base: f64, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| (base as f32).powf(pair as f32 / pairs as f32).recip()).collect()
}

fn optional(parameters: &Value, key: &str) -> Result<Option<f64>> {
    let value: Option<f64> = setting(parameters, key)?;
    require!(value.is_none_or(|value| value > 0.0), "{key} must be above 0, not {}", parameters[key]);
    Ok(value)
}

fn required(parameters: &Value, key: &str) -> Result<f64> {
    optional(parameters, key)?.ok_or_else(|| invalid(format!("this RoPE scaling needs {key}")))
}

impl Rope {
    /// The key of divisors for the frequencies, which only a GGUF file can have.
    pub(in crate::models) const DIVISORS: &str = "rope_freqs";

    pub(in crate::models) fn read(config: &Config, head_width: usize) -> Result<Self> {
        require!(head_width.is_multiple_of(2), "RoPE needs heads of an even width, not {head_width}");
        for key in ["rope_scaling", "rope_parameters"] {
            config.get::<Option<serde_json::Map<String, Value>>>(key)?;
        }
        let older = &config.json["rope_scaling"];
        let has_older = older.as_object().is_some_and(|keys| !keys.is_empty());
        let parameters = if has_older { older } else { &config.json["rope_parameters"] };
        for json in [parameters, &config.json] {
            refuse_unless(json, "partial_rotary_factor", &[json!(1)])?;
        }
        for kind_of_layer in ["full_attention", "sliding_attention"] {
            refuse_unless(parameters, kind_of_layer, &[])?;
        }
        let base = optional(parameters, "rope_theta")?.or(optional(&config.json, "rope_theta")?).unwrap_or(10_000.0);
        let context = config.size("max_position_embeddings")?;
        let mut rope =
            Self { base, frequencies: frequencies(base, head_width / 2), amplitude: 1.0, dynamic: None, context };

        let key = "original_max_position_embeddings";
        let trained = optional(&config.json, key)?.or(optional(parameters, key)?).unwrap_or(context as f64);
        match setting::<Option<String>>(parameters, "rope_type")?.or(setting(parameters, "type")?).as_deref() {
            None | Some("default") => {}
            Some("linear") => {
                let factor = required(parameters, "factor")?;
                rope.slow_down(factor, |_, _| 1.0);
                rope.extend_context(context as f64 * factor);
            }
            Some("dynamic") => {
                rope.dynamic = Some((required(parameters, "factor")?, context));
                rope.context = MAX_SIZE;
            }
            Some("llama3") => rope.scale_as_llama3(parameters, trained)?,
            Some("yarn") => rope.scale_as_yarn(parameters, trained)?,
            Some(other) => return Err(invalid(format!("RoPE scaling of the type {other:?} is not supported"))),
        }
        if let Some(divisors) = config.get::<Option<Vec<f32>>>(Self::DIVISORS)? {
            require!(divisors.len() == head_width / 2, "{} must have {} values", Self::DIVISORS, head_width / 2);
            rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        let is_finite = rope.frequencies.iter().all(|frequency| frequency.is_finite());
        require!(is_finite, "the settings of RoPE give angles that are not finite");
        Ok(rope)
    }

    pub(in crate::models) fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }

    fn extend_context(&mut self, positions: f64) {
        self.context = self.context.max(positions as usize).min(MAX_SIZE);
    }

    /// Divides a share of each frequency by `factor`. The share is a function of the pair's number and its frequency.
    fn slow_down(&mut self, factor: f64, share: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let own = f64::from(*frequency);
            let share = share(pair as f64, own).clamp(0.0, 1.0);
            *frequency = (own * (1.0 - share) + own / factor * share) as f32;
        }
    }

    fn scale_as_llama3(&mut self, parameters: &Value, trained: f64) -> Result<()> {
        let low = required(parameters, "low_freq_factor")?;
        let high = required(parameters, "high_freq_factor")?;
        self.slow_down(required(parameters, "factor")?, |_, frequency| {
            (high - trained * frequency / TAU) / (high - low)
        });
        Ok(())
    }

    fn scale_as_yarn(&mut self, parameters: &Value, trained: f64) -> Result<()> {
        let factor = optional(parameters, "factor")?.unwrap_or(self.context as f64 / trained);
        let nonzero = |key| setting::<Option<f64>>(parameters, key).map(|value| value.filter(|&value| value != 0.0));
        let gain = |slope: f64| 1.0 + 0.1 * slope * factor.ln().max(0.0);
        let implied = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?).map_or(gain(1.0), |(a, b)| gain(a) / gain(b));
        self.amplitude = optional(parameters, "attention_factor")?.unwrap_or(implied) as f32;

        // The pair that makes so many turns over the trained context.
        let pairs = self.frequencies.len() as f64;
        let pair_of = |turns: f64| pairs * (trained / (turns * TAU)).ln() / self.base.ln();
        let mut first = pair_of(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_of(nonzero("beta_slow")?.unwrap_or(1.0));
        if setting::<Option<bool>>(parameters, "truncate")?.unwrap_or(true) {
            first = first.floor();
            last = last.ceil();
        }
        first = first.max(0.0);
        last = last.min(2.0 * pairs - 1.0);
        let ramp = if first == last { 0.001 } else { last - first };
        self.slow_down(factor, |pair, _| (pair - first) / ramp);
        self.extend_context(trained * factor);
        Ok(())
    }

    /// Whether the angles in a text of so many tokens depend on that number.
    pub(in crate::models) fn stretches(&self, total: usize) -> bool {
        self.dynamic.is_some_and(|(_, trained)| total > trained)
    }

    fn frequencies_for(&self, total: usize) -> Cow<'_, [f32]> {
        let Some((factor, trained)) = self.dynamic.filter(|_| self.stretches(total)) else {
            return Cow::from(&self.frequencies);
        };
        let pairs = self.frequencies.len();
        let growth = factor * total as f64 / trained as f64 - (factor - 1.0);
        frequencies(self.base * growth.powf(pairs as f64 / (pairs as f64 - 1.0)), pairs).into()
    }

    /// The cosines and the sines, as `[places, pairs]`. A place is a position, and the length of its text.
    pub(in crate::models) fn angles(
        &self,
        places: impl Iterator<Item = (usize, usize)>,
        dtype: DType,
        device: Device,
    ) -> [Tensor; 2] {
        let pairs = self.frequencies.len();
        let mut angles = Vec::new();
        for (position, total) in places {
            angles.extend(self.frequencies_for(total).iter().map(|step| position as f32 * step));
        }
        [f32::cos, f32::sin].map(|wave| {
            let values = angles.iter().map(|&angle| wave(angle) * self.amplitude).collect();
            Tensor::from_vec(values, [angles.len() / pairs, pairs], device).cast(dtype)
        })
    }
}
