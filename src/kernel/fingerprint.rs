//! Identities that last from one process to the next.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

/// A hash of all that affects a kernel.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct Fingerprint(pub u64);

impl Fingerprint {
    pub fn and_bytes(self, bytes: &[u8]) -> Self {
        Self(XxHash64::oneshot(self.0, bytes))
    }

    pub fn and(self, parts: impl Debug) -> Self {
        self.and_bytes(format!("{parts:?}").as_bytes())
    }
}
