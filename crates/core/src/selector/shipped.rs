//! Searches of built-in kernels that come with the library, for a search that has no other history.

use serde::Deserialize;

use super::archive::Ranking;
use super::predicting::shape_distance;
use crate::kernel::{KernelTemplate, Problem, Value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShippedSearch {
    pub operation: String,
    pub kernel: String,
    /// That of the operation's first tensor.
    dtype: String,
    extents: Vec<i64>,
    parameters: Vec<String>,
    /// Each variant's values, the fastest first.
    pub variants: Vec<Vec<Value>>,
}

impl ShippedSearch {
    /// It leaves out any variant that the kernel no longer has.
    pub fn ranking(&self, template: &KernelTemplate) -> Ranking {
        let names = || self.parameters.iter().map(String::as_str);
        self.variants.iter().filter_map(|it| template.space.point_of(names().zip(it))).collect()
    }
}

/// A shape that is further off, by a factor of 20 along one axis, wants other variants.
const MAX_DISTANCE: f32 = 3.0;

/// A kernel's search at the nearest shape, in the problem's type.
pub(super) fn nearest(
    searches: &[ShippedSearch],
    template: &KernelTemplate,
    problem: &Problem,
) -> Option<Ranking> {
    let (operation, extents) = (problem.operation(), problem.extents());
    let dtype = problem.dtype(operation.tensors().first()?).to_string();
    let own = (operation.name(), template.name(), &*dtype, extents.len());
    let fitting = searches
        .iter()
        .filter(|it| (&*it.operation, &*it.kernel, &*it.dtype, it.extents.len()) == own);
    let distance = |search: &ShippedSearch| shape_distance(&search.extents, &extents);
    let ranking = fitting
        .filter(|it| distance(it) <= MAX_DISTANCE)
        .min_by(|a, b| distance(a).total_cmp(&distance(b)))?
        .ranking(template);
    if ranking.is_empty() { None } else { Some(ranking) }
}
