//! How much each axis varies among the shapes of a family.

#[derive(Default)]
pub(super) struct Spread {
    count: f64,
    /// For each axis, the sum of the logarithms of its extents, and the sum of their squares.
    sums: Vec<[f64; 2]>,
}

impl Spread {
    pub fn add(&mut self, position: &[f32]) {
        self.count += 1.0;
        self.sums.resize(self.sums.len().max(position.len()), [0.0; 2]);
        for ([sum, squares], &at) in self.sums.iter_mut().zip(position) {
            *sum += f64::from(at);
            *squares += f64::from(at).powi(2);
        }
    }

    /// Each axis's weight in a squared distance: the inverse of its variance, relative to the mean.
    /// So a stride of 1 or 2 separates shapes as well as a width that ranges over thousands.
    pub fn weights(&self, axes: usize) -> Vec<f32> {
        /// Added to each variance, as a share of their mean. It limits a weight to 20.
        const MIN_SHARE: f64 = 0.05;
        /// Below this variance, which is about 10% of a size, the axes count alike.
        const MIN_VARIANCE: f64 = 0.01;

        let variance = |axis: usize| {
            let Some([sum, squares]) = self.sums.get(axis) else { return 0.0 };
            squares / self.count - (sum / self.count).powi(2)
        };
        let mean = (0..axes).map(variance).sum::<f64>() / axes as f64;
        let weight =
            |axis| (mean + MIN_VARIANCE) / (variance(axis) + MIN_SHARE * mean + MIN_VARIANCE);
        (0..axes).map(|axis| weight(axis) as f32).collect()
    }
}
