//! The times that variants have had at the shapes of one family, on one device.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::shape_model::{self, Observation, Prediction};
use super::spread::Spread;
use super::timings::{ShapeTiming, Timings, position};
use crate::kernel::{ComputeKernel, Fingerprint, Problem, Value};
use crate::profile::ShapeEntry;

/// What is kept, with the oldest dropped first. Every new shape scans it all, so it is bounded.
const MAX_VARIANTS: usize = 256;
const MAX_TIMINGS: usize = 16_384;

/// The timings that a prediction is fitted to. A first job waits for the fit, whose cost is cubic.
const FITTED_TIMINGS: usize = 96;

/// The most from one variant. Its more distant timings would add little.
const FITTED_TIMINGS_PER_VARIANT: usize = 32;

#[derive(Default)]
pub(crate) struct TimingHistory {
    /// The references, and the variants that are proven at some shape, by identity.
    variants: IndexMap<Fingerprint, Variant>,
    spread: Spread,
}

struct Variant {
    name: Arc<VariantName>,
    timings: Timings,
}

/// How to find a variant among an operation's kernels, if it is still there.
pub(crate) struct VariantName {
    pub kernel: String,
    pub parameters: BTreeMap<String, Value>,
    pub identity: Fingerprint,
}

impl TimingHistory {
    /// Reads the shapes that a profile has for one family.
    pub fn restore(shapes: &BTreeMap<String, ShapeEntry>) -> Self {
        let mut history = Self::default();
        // Winners are added last, so that they are the last to be dropped.
        for serving in [false, true] {
            for saved in shapes.values().flat_map(|shape| &shape.candidates) {
                if saved.trusted && saved.serving == serving {
                    let name = || (saved.kernel.clone(), saved.parameters.clone());
                    history.add_named(saved.identity, name);
                }
            }
        }
        for shape in shapes.values().filter(|shape| shape.guess > 0.0) {
            for saved in &shape.candidates {
                if let Some(variant) = history.variants.get_mut(&saved.identity)
                    && let Some(seconds) = saved.typical_seconds()
                {
                    let ratio = seconds / shape.guess;
                    let timing = ShapeTiming::new(&shape.extents, ratio, saved.serving);
                    history.spread.add(&timing.position);
                    variant.timings.insert(&timing);
                }
            }
        }
        history.trim();
        history
    }

    /// Adds what another process has timed at a shape.
    pub fn take_in(&mut self, shape: &ShapeEntry) {
        for saved in shape.candidates.iter().filter(|saved| saved.trusted) {
            self.add_named(saved.identity, || (saved.kernel.clone(), saved.parameters.clone()));
            if let Some(seconds) = saved.typical_seconds()
                && shape.guess > 0.0
            {
                let timing = ShapeTiming::new(&shape.extents, seconds / shape.guess, saved.serving);
                self.record(saved.identity, timing);
            }
        }
    }

    /// Adds a variant, or renews one, so that it is the last to be dropped.
    pub fn add_variant(&mut self, identity: Fingerprint, kernel: &ComputeKernel) {
        self.add_named(identity, || {
            let parameters = kernel.tuned().map(|(name, value)| (name.into(), value.clone()));
            (kernel.template().name().into(), parameters.collect())
        });
    }

    fn add_named(
        &mut self,
        identity: Fingerprint,
        name: impl FnOnce() -> (String, BTreeMap<String, Value>),
    ) {
        let variant = self.variants.shift_remove(&identity).unwrap_or_else(|| {
            let (kernel, parameters) = name();
            let name = Arc::new(VariantName { kernel, parameters, identity });
            Variant { name, timings: Timings::default() }
        });
        self.variants.insert(identity, variant);
        if self.variants.len() > MAX_VARIANTS {
            self.variants.shift_remove_index(0);
        }
    }

    /// Records a variant's time, in place of any earlier one at that shape. It is ignored unless
    /// the variant has been added.
    pub fn record(&mut self, identity: Fingerprint, timing: ShapeTiming) {
        let Some(Variant { timings, .. }) = self.variants.get_mut(&identity) else { return };
        if timings.insert(&timing) {
            self.spread.add(&timing.position);
            self.trim();
        }
    }

    /// Drops the oldest timings of whichever variant has the most, an eighth at a time.
    fn trim(&mut self) {
        while self.variants.values().map(|it| it.timings.len()).sum::<usize>() > MAX_TIMINGS
            && let Some(largest) = self.variants.values_mut().max_by_key(|it| it.timings.len())
        {
            largest.timings.drop_oldest(largest.timings.len().div_ceil(8));
        }
    }

    /// Every variant, with those that serve the nearest shapes first.
    pub fn nearest_variants(&self, problem: &Problem) -> Vec<Arc<VariantName>> {
        /// Added to the squared distance of a shape where the variant lost. It is large enough to
        /// put the winners of all but very distant shapes first.
        const LOSER_PENALTY: f32 = 100.0;

        let here = position(&problem.extents());
        let distance =
            |it: &Variant| it.timings.distance_to_a_win(&here, LOSER_PENALTY).unwrap_or(0.0);
        let mut all = Vec::from_iter(self.variants.values().map(|it| (distance(it), &it.name)));
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.into_iter().map(|(_, name)| name.clone()).collect()
    }

    /// Selects the timings that best predict these variants at a problem's shape.
    pub fn training_set(&self, problem: &Problem, identities: &[Fingerprint]) -> TrainingSet {
        let here = position(&problem.extents());
        let each = (FITTED_TIMINGS / identities.len().max(1)).clamp(1, FITTED_TIMINGS_PER_VARIANT);
        let (weights, mut observed) = (self.spread.weights(here.len()), Vec::new());
        for (candidate, identity) in identities.iter().enumerate() {
            let Some(Variant { timings, .. }) = self.variants.get(identity) else { continue };
            for (offset, log_time) in timings.nearest(&here, &weights, each) {
                observed.push(Observation { candidate, offset, log_time });
            }
        }
        TrainingSet { observed, weights, variants: identities.len() }
    }
}

/// A copy of some timings, so that the slow fit needs no lock on the history.
pub(crate) struct TrainingSet {
    observed: Vec<Observation>,
    /// Of each axis, in a squared distance.
    weights: Vec<f32>,
    variants: usize,
}

impl TrainingSet {
    /// A prediction for each of its variants. It is empty if none of them has been timed.
    pub fn predict(&self) -> Vec<Prediction> {
        shape_model::predict(&self.observed, &self.weights, self.variants)
    }
}

/// The distance between two shapes, in logarithms of extents.
pub(crate) fn shape_distance(a: &[i64], b: &[i64]) -> f32 {
    position(a).iter().zip(position(b)).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}
