//! Estimates the time of a candidate that has not run at a shape.
//!
//! With no measurements, a [`roofline`] gives the estimate. With some at other shapes, a Gaussian
//! process predicts the ratio of the time to the roofline's.

mod accuracy;
mod gaussian;
mod history;
pub(crate) mod roofline;
mod shape_model;
mod spread;
mod timings;

pub(crate) use accuracy::PredictionError;
pub(crate) use gaussian::{Cholesky, LOGISTIC_SCALE, centre, dot, normal_cdf};
pub(crate) use history::{TimingHistory, VariantName, shape_distance};
pub(crate) use shape_model::Prediction;
pub(crate) use timings::ShapeTiming;
