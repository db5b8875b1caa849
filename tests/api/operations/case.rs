//! One job of a built-in operation, held against [`exact`](super::exact).

use std::collections::HashMap;

use fastrand::Rng;
use kernelyard::{Constraints, DType, Problem, Runtime, SeededJob, Value, f16};

use super::exact::{Given, element};
use crate::support::values;

/// Of a larger output, this many elements are checked at each end, and about as many in between.
const CHECKED: usize = 1500;

pub struct Case {
    problem: Problem,
    pub data: SeededJob,
    numbers: HashMap<String, f64>,
}

/// A problem's own numbers, and one that makes sense for each scalar that it leaves open.
pub fn numbers(problem: &Problem, seed: u64) -> HashMap<String, f64> {
    let mut random = Rng::with_seed(seed);
    let whole = |(name, value): (&str, &Value)| Some((name.to_owned(), value.as_i64()? as f64));
    let mut numbers = HashMap::from_iter(problem.values().filter_map(whole));
    for name in problem.operation().scalars().iter().map(|arg| arg.name.as_str()) {
        let value = match name {
            _ if numbers.contains_key(name) => continue,
            "past" if problem.operation().name() == "rope" => random.u32(99_000..131_072).into(),
            "past" => random.usize(..=(numbers["capacity"] - numbers["tokens"]) as usize) as f64,
            "value" if problem.values().any(|it| it == ("T", &DType::Bool.into())) => 1.0,
            "step" | "b" | "value" => random.u32(2..9).into(),
            "eps" => 1.0 / 1024.0,
            _ => f64::from(random.u8(4..15)) / 16.0,
        };
        numbers.insert(name.into(), value);
    }
    let is_boolean = problem.values().any(|it| it == ("M", &DType::Bool.into()));
    numbers.insert("has_boolean_mask".into(), u8::from(is_boolean).into());
    numbers
}

/// Those of some [`numbers`] that a job must be given.
pub fn scalars<'a>(problem: &'a Problem, numbers: &HashMap<String, f64>) -> Vec<(&'a str, Value)> {
    let names = problem.operation().scalars().iter().map(|arg| arg.name.as_str());
    let open = names.filter(|&name| problem.values().all(|(known, _)| known != name));
    let value =
        |number: f64| if number.fract() == 0.0 { (number as usize).into() } else { number.into() };
    open.map(|name| (name, value(numbers[name]))).collect()
}

impl Case {
    pub fn of(rt: &Runtime, operation: &str, sizes: &[(&str, usize)]) -> Self {
        Self::new(
            rt,
            Problem::new(&rt.operation(operation).unwrap(), sizes.iter().copied()).unwrap(),
            1,
        )
    }

    pub fn new(rt: &Runtime, problem: Problem, seed: u64) -> Self {
        let (mut data, numbers) = (rt.seeded_job(&problem, seed).unwrap(), numbers(&problem, seed));
        for (name, value) in scalars(&problem, &numbers) {
            data = data.scalar(name, value).unwrap();
        }
        Self { problem, data, numbers }
    }

    /// The same under a pin, with values of any kind.
    pub fn pinned(
        rt: &Runtime,
        operation: &str,
        values: &[(&str, Value)],
        pin: &Constraints,
    ) -> Self {
        let problem = Problem::new(&rt.operation(operation).unwrap(), values.iter().cloned());
        Self::new(rt, problem.unwrap().constrained(pin), 1)
    }

    /// Changes an input of f32 or f16, given each element's index and value.
    pub fn with(self, name: &str, change: impl Fn(usize, f32) -> f32) -> Self {
        let tensor = self.data.tensor(name).unwrap();
        let numbers = values(tensor).into_iter().enumerate();
        let changed = numbers.map(|(index, number)| change(index, number as f32));
        match tensor.dtype() {
            DType::F16 => tensor.write(&Vec::from_iter(changed.map(f16::from_f32))).unwrap(),
            _ => tensor.write(&Vec::from_iter(changed)).unwrap(),
        }
        self
    }

    pub fn with_scalar(mut self, name: &str, value: f32) -> Self {
        self.numbers.insert(name.into(), value.into());
        Self { data: self.data.scalar(name, value).unwrap(), ..self }
    }

    /// Runs it with NaN or nonsense in each output that is only written.
    pub fn check(self) {
        let (operation, tensor) =
            (self.problem.operation(), |name: &str| self.data.tensor(name).unwrap());
        for arg in operation.tensors().iter().filter(|arg| !arg.access.reads()) {
            let tensor = tensor(&arg.name);
            tensor
                .write_bytes(&vec![
                    0x7f;
                    tensor.shape().iter().product::<usize>() * tensor.dtype().size()
                ])
                .unwrap();
        }
        let before =
            Vec::from_iter(operation.tensors().iter().map(|arg| values(tensor(&arg.name))));
        let names = operation.tensors().iter().map(|arg| arg.name.clone());
        let tensors = names.zip(before.iter().map(Vec::as_slice)).collect();
        let given = Given { tensors, numbers: self.numbers.clone() };
        let report = self.data.job().submit().and_then(|job| job.wait());
        let report = report.unwrap_or_else(|error| panic!("{}: {error}", self.problem));

        for name in
            operation.tensors().iter().filter(|arg| arg.access.writes()).map(|arg| &arg.name)
        {
            let (got, dtype) = (values(tensor(name)), tensor(name).dtype());
            // Each element of a long row would take a pass over that row.
            let some = CHECKED
                .min((1 << 26) / before.iter().map(Vec::len).fold(1 << 10, usize::max) / 4 + 1);
            let stride = (got.len() / some) | 1;
            let indices = (0..got.len())
                .filter(|index| index % stride == 0 || *index < some || index + some >= got.len());
            let exact = Vec::from_iter(
                indices.map(|index| (index, element(operation.name(), &given, name, index))),
            );
            let floor = self.floor();
            // A library may round a sum to 16 bits before it adds a bias and a residual, each up to 1.
            let by = &report.selection().chosen.kernel;
            let rounds_twice =
                dtype.size() == 2 && (by.starts_with("cublaslt") || by.starts_with("cudnn"));
            // Tensor cores take attention's weights in 16 bits, and each value is up to 1.
            let rounds_weights = by.ends_with("mma") && operation.name().ends_with("attention");
            // They take decoded weights in 16 bits too, and each of those has a rounding error.
            let rounds_factors = by.ends_with("mma") && operation.name() == "matmul_quantized";
            for (index, exact) in exact {
                let (got, size) = (got[index], exact.abs().max(floor));
                let size = if rounds_twice { 2.0 * size + 2.0 } else { size };
                let size = if rounds_weights { size + 1.0 } else { size };
                let size = if rounds_factors { size + 2.0 * floor } else { size };
                let is_right = match dtype {
                    DType::F32 if by.ends_with("tf32") => (got - exact).abs() <= 3e-3 * size,
                    DType::F32 => (got - exact).abs() <= 3e-5 * size,
                    DType::F16 => {
                        (got - exact).abs() <= 1e-3 * size + 1e-4 || exact.abs() > 65_000.0
                    }
                    DType::BF16 => (got - exact).abs() <= 4e-3 * size,
                    DType::Bool => got == f64::from(exact != 0.0),
                    // A quotient by zero is its dividend.
                    _ if !exact.is_finite() => got == given.tensors["a"][index],
                    DType::I64 => got == exact.trunc(),
                    DType::I8 => got == exact.trunc().clamp(-128.0, 127.0),
                    DType::U8 => got == exact.trunc().clamp(0.0, 255.0),
                    DType::U32 if operation.name() == "cast" => got == exact.trunc().max(0.0),
                    _ => got as i64 as u32 == exact as i64 as u32,
                };
                let is_same = got == exact || (got.is_nan() && exact.is_nan());
                assert!(
                    is_right || is_same,
                    "{} by {}: {name}[{index}] is {got}, not {exact}",
                    self.problem,
                    report.selection().chosen
                );
            }
        }
    }

    /// Results nearer zero come of terms that cancel, and are judged as if this large.
    fn floor(&self) -> f64 {
        let size = |names: &[&str]| {
            names.iter().filter_map(|&name| self.numbers.get(name)).product::<f64>().sqrt()
        };
        match self.problem.operation().name() {
            "softmax" => 1e-30,
            "matmul" | "batched_matmul" | "matmul_quantized" => size(&["k"]) / 3.0,
            "conv2d" | "conv2d_nhwc" => size(&["c", "r", "s"]) / 3.0,
            "cumsum" => size(&["cols"]) / 3.0,
            "index_add" => size(&["n"]) / size(&["rows"]) / 3.0 + 0.1,
            "scatter_add" => size(&["n"]) / size(&["cols"]) / 3.0 + 0.1,
            "sum" | "dot" | "sum_rows" | "dot_rows" => size(&["n", "cols"]) / 3.0,
            _ => 0.1,
        }
    }
}
