//! What earlier searches of a kernel predict for a new one, and whether they are still believed.

use super::surrogate::{KnownPoints, Predictor, rank_scores};
use crate::kernel::{Point, Space};
use crate::selector::archive::Ranking;
use crate::selector::predicting::{centre, dot};

#[derive(Default)]
pub(super) struct Prior {
    models: Vec<Model>,
}

/// The Gaussian process of one earlier search. It keeps little, since every problem has several.
struct Model {
    ranking: Ranking,
    /// Fitted on first use, since most searches never get past their hints.
    weights: Option<Vec<f64>>,
}

impl Prior {
    /// Replaces its searches. One that has not changed keeps its fit.
    pub fn update(&mut self, space: &Space, mut searches: Vec<Ranking>) {
        /// A shorter search says too little about the variants that it did not try.
        const MIN_VARIANTS: usize = 8;

        // A library's algorithms have no place in its space, so nothing relates one to another.
        searches.retain(|ranking| ranking.len() >= MIN_VARIANTS && space.len() > 1);
        let mut old = std::mem::take(&mut self.models);
        for ranking in searches {
            let same = old.iter_mut().find(|model| model.ranking == ranking);
            self.models.push(Model { weights: same.and_then(|it| it.weights.take()), ranking });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.models.is_empty()
    }

    /// The variants in all of its searches. A prediction's cost is in proportion to them.
    pub fn variants(&self) -> usize {
        self.models.iter().map(|model| model.ranking.len()).sum()
    }

    /// The best few variants of each search.
    pub fn favourites(&self) -> impl Iterator<Item = Point> {
        /// They cost little to score, and in a space of many constraints are hard to find by chance.
        const FAVOURITES: usize = 8;

        self.models.iter().flat_map(|model| model.ranking.iter().copied().take(FAVOURITES))
    }

    /// Drops the searches that fail to predict the order of the variants tried, which are given
    /// from the fastest to the slowest. Returns a predictor for each of the others.
    pub fn retain_predictive(&mut self, space: &Space, ranked: &[Point]) -> Vec<Predictor> {
        /// The correlation that a search must show once this many variants have been tried. Chance
        /// alone gives one that large about once in a hundred times.
        const MIN_CORRELATION: f64 = 0.5;
        const JUDGED_AT: f64 = 25.0;

        // Until then it has the benefit of the doubt, which shrinks as the standard error does.
        let doubt = ((JUDGED_AT / ranked.len() as f64).sqrt() - 1.0).max(0.0);
        let mut predictors = Vec::new();
        self.models.retain_mut(|model| {
            let mut predictor = model.predictor(space);
            let predicted = ranked.iter().map(|&it| predictor.score(&space.coordinates(it)));
            let fit = correlation(predicted.collect(), rank_scores(ranked.len()));
            let is_predictive = fit >= MIN_CORRELATION - doubt;
            if is_predictive {
                predictors.push(predictor);
            }
            is_predictive
        });
        predictors
    }
}

impl Model {
    fn predictor(&mut self, space: &Space) -> Predictor {
        let known = KnownPoints::new(space, &self.ranking);
        let fit = || known.cholesky(|_, _| 0.0).weights(rank_scores(self.ranking.len()));
        let weights = self.weights.get_or_insert_with(fit).clone();
        Predictor { known, weights }
    }
}

/// It is 0 if either side does not vary.
fn correlation(mut a: Vec<f64>, mut b: Vec<f64>) -> f64 {
    centre(&mut a);
    centre(&mut b);
    dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt().max(f64::EPSILON)
}
