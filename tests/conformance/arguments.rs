//! The JSON arguments of a case, as the types that operators take.

use consort::{DType, Reduction, Scalar, Slice};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Outcome;

pub(crate) struct Arguments(pub Value);

impl Arguments {
    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> Outcome<T> {
        T::deserialize(&self.0[name]).map_err(|error| format!("argument `{name}`: {error}").into())
    }

    /// One that may be left out, or be `null`.
    pub(crate) fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> Outcome<T> {
        Ok(self.get::<Option<T>>(name)?.unwrap_or(default))
    }

    pub(crate) fn text(&self, name: &str) -> Outcome<&str> {
        self.0[name].as_str().ok_or_else(|| format!("argument `{name}` is not text").into())
    }

    pub(crate) fn float(&self, name: &str) -> Outcome<f64> {
        self.0[name].as_str().map_or_else(|| self.get(name), |text| Ok(text.parse()?))
    }

    pub(crate) fn integer(&self, name: &str) -> Outcome<i64> {
        self.get(name)
    }

    pub(crate) fn integers(&self, name: &str) -> Outcome<Vec<i64>> {
        self.get(name)
    }

    pub(crate) fn sizes(&self, name: &str) -> Outcome<Vec<usize>> {
        self.get(name)
    }

    pub(crate) fn dtype(&self) -> Outcome<DType> {
        self.get("dtype")
    }

    /// A number keeps its kind, which counts for promotion. JSON lacks `inf`, `-inf` and `nan`, so they are text.
    pub(crate) fn scalar(&self, name: &str) -> Outcome<Scalar> {
        Ok(match &self.0[name] {
            Value::Bool(flag) => (*flag).into(),
            Value::String(text) => text.parse::<f64>()?.into(),
            number if number.is_i64() => self.integer(name)?.into(),
            _ => self.float(name)?.into(),
        })
    }

    /// One size for both height and width, or one for each.
    pub(crate) fn pair(&self, name: &str) -> Outcome<[usize; 2]> {
        match self.get(name).map(|size| vec![size]).or_else(|_| self.sizes(name))?[..] {
            [size] => Ok([size; 2]),
            [height, width] => Ok([height, width]),
            _ => Err(format!("argument `{name}` needs one or two sizes").into()),
        }
    }

    pub(crate) fn reduction(&self) -> Outcome<Reduction> {
        match self.text("reduction")? {
            "mean" => Ok(Reduction::Mean),
            "sum" => Ok(Reduction::Sum),
            "batchmean" => Ok(Reduction::BatchMean),
            "none" => Ok(Reduction::None),
            other => Err(format!("unknown reduction `{other}`").into()),
        }
    }

    /// For each dimension an index, or `[start, end, step]` with `null` for an open end.
    pub(crate) fn slices(&self) -> Outcome<Vec<Slice>> {
        let slice = |value: Value| {
            if let Some(index) = value.as_i64() {
                return Ok(index.into());
            }
            Ok(match serde_json::from_value::<(i64, Option<i64>, usize)>(value)? {
                (start, Some(end), step) => Slice::stepped(start..end, step),
                (start, None, step) => Slice::stepped(start.., step),
            })
        };
        self.get::<Vec<Value>>("slices")?.into_iter().map(slice).collect()
    }
}
