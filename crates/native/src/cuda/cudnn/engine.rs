//! cuDNN's algorithms, which it calls engines, and which of them may run. Nothing here calls the
//! library.

use std::ffi::c_int;
use std::{fmt, str};

use kernelyard_core::error::{Error, Result};

use crate::cuda::algorithm;

/// An engine, with a value for each type of knob that it has.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Configuration {
    pub engine: i64,
    /// In the order of their types.
    pub knobs: Vec<(c_int, i64)>,
}

/// `engine:28,k2:3,k14:1`.
impl fmt::Display for Configuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let knobs = self.knobs.iter().map(|&(knob, value)| (format!("k{knob}"), value));
        f.write_str(&algorithm::spell([("engine".into(), self.engine)].into_iter().chain(knobs)))
    }
}

impl str::FromStr for Configuration {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let knob = |&(key, value): &(&str, i64)| {
            Some((key.strip_prefix('k')?.parse::<u8>().ok()?.into(), value))
        };
        if let [("engine", engine), ref knobs @ ..] = algorithm::read(name)?[..]
            && let Some(knobs) = knobs.iter().map(knob).collect()
        {
            return Ok(Self { engine, knobs });
        }
        Err(algorithm::unknown(name))
    }
}

/// What cuDNN says of an engine.
#[derive(Debug)]
pub(super) struct Notes {
    pub numerical: Vec<c_int>,
    pub behavior: Vec<c_int>,
}

const TENSOR_CORES: c_int = 0;
const NARROWS_INPUTS: c_int = 1;
const NARROWS_SUMS: c_int = 2;
const FFT: c_int = 3;
const NONDETERMINISTIC: c_int = 4;
const WINOGRAD: c_int = 5;

const COMPILES_AT_RUN_TIME: c_int = 0;

/// What an engine may do for one request.
#[derive(Clone, Copy)]
pub(super) struct Allowed {
    /// They would round an f32 to TF32.
    pub tensor_cores: bool,
    pub compiling: bool,
    pub workspace_bytes: usize,
}

impl Notes {
    /// Fails if the engine may not run.
    pub fn check(&self, allowed: Allowed) -> Result<()> {
        let has = |note| self.numerical.contains(&note);
        let rounds = has(TENSOR_CORES) && !allowed.tensor_cores;
        let why = if has(NARROWS_INPUTS) || has(NARROWS_SUMS) || rounds {
            "computes with less precision than f32"
        } else if has(FFT) || has(WINOGRAD) {
            "spreads a NaN to results that do not depend on it"
        } else if has(NONDETERMINISTIC) {
            "gives results that vary from run to run"
        } else if self.behavior.contains(&COMPILES_AT_RUN_TIME) && !allowed.compiling {
            // A new shape's first job would wait for that, once for each candidate.
            "is compiled for each shape"
        } else {
            return Ok(());
        };
        Err(Error::call(format!("the algorithm {why}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engines_name_holds_its_knobs() {
        let configuration = Configuration { engine: 28, knobs: vec![(2, 3), (14, -1)] };
        assert_eq!(configuration.to_string(), "engine:28,k2:3,k14:-1");
        assert_eq!(configuration.to_string().parse::<Configuration>().unwrap(), configuration);
        for bad in ["", "k2:3", "engine:1,tile:2", "engine:1,k-1:2", "engine:one"] {
            assert!(bad.parse::<Configuration>().is_err(), "{bad}");
        }
    }

    #[test]
    fn no_engine_may_round_an_f32_or_transform_its_images() {
        let allows = |note, is_f32: bool| {
            let allowed = Allowed { tensor_cores: !is_f32, compiling: false, workspace_bytes: 0 };
            Notes { numerical: vec![note], behavior: Vec::new() }.check(allowed).is_ok()
        };
        assert!(allows(TENSOR_CORES, false) && !allows(TENSOR_CORES, true));
        assert!([NARROWS_INPUTS, NARROWS_SUMS, FFT, WINOGRAD].iter().all(|&it| !allows(it, false)));
    }
}
