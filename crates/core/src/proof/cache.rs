//! The hard data that a reference and a candidate have been found to take.
//!
//! Finding it takes hundreds of runs at a tiny shape. A kernel that is proven anew for each of its
//! problems would repeat exactly those.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::data::DataSpec;
use crate::kernel::Fingerprint;
use crate::message::{ComparisonSpec, DeviceId};

/// It is emptied at this many, which bounds its memory where every shape has its own compile.
const MAX_ENTRIES: usize = 1024;

/// Hard data that the reference takes.
#[derive(Clone, Copy)]
pub(super) struct HardData {
    pub recipe: DataSpec,
    /// How many times as long as on ordinary data the more affected kernel takes on it.
    pub slowdown: f64,
}

/// The reference and the candidate, each as compiled for its device.
type Key = [(DeviceId, Fingerprint); 2];

/// That of one family.
#[derive(Default)]
pub struct HardDataCache(Mutex<HashMap<Key, Vec<HardData>>>);

impl HardDataCache {
    pub(super) fn get(&self, comparison: &ComparisonSpec) -> Option<Vec<HardData>> {
        self.0.lock().get(&key(comparison)).cloned()
    }

    pub(super) fn insert(&self, comparison: &ComparisonSpec, hard: &[HardData]) {
        let mut all = self.0.lock();
        if all.len() >= MAX_ENTRIES {
            all.clear();
        }
        all.insert(key(comparison), hard.into());
    }
}

fn key(comparison: &ComparisonSpec) -> Key {
    [&comparison.reference, &comparison.candidate].map(|it| (it.device, it.kernel.fingerprint))
}
