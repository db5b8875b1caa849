//! How far predictions have been from the times that followed.

#[derive(Default)]
pub(crate) struct PredictionError {
    sum: f64,
    count: u64,
}

impl PredictionError {
    /// `miss` is the absolute log ratio of a time to its prediction.
    pub fn add(&mut self, miss: f64) {
        self.sum += miss;
        self.count += 1;
    }

    /// The geometric mean of the factors by which predictions were off.
    pub fn factor(&self) -> Option<f64> {
        if self.count == 0 { None } else { Some((self.sum / self.count as f64).exp()) }
    }
}
