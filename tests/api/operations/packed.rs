//! The CPU keeps packed copies of weights that do not change, and never uses a stale one.

use kernelyard::{
    Constraints, DType, JobBuilder, MemoryLocation, Mode, Result, Runtime, SharedMemory, Tensor,
};

use crate::support::{frozen, on, signed, until, values};

/// Enough jobs for the last to use a copy that an earlier one made.
const JOBS: usize = 5;

/// A product of 9 rows with weights stored as `[k, n]`, or a convolution of one 9 by 9 image.
struct Layer {
    is_product: bool,
    x: Tensor,
    weights: Tensor,
}

impl Layer {
    const INPUTS: usize = 65;
    const OUTPUTS: usize = 67;

    fn both(rt: &Runtime) -> [Self; 2] {
        [true, false].map(|is_product| {
            let (x, weights) = match is_product {
                true => (vec![9, Self::INPUTS], vec![Self::INPUTS, Self::OUTPUTS]),
                false => (vec![1, Self::INPUTS, 9, 9], vec![Self::OUTPUTS, Self::INPUTS, 3, 3]),
            };
            Self { is_product, x: random(rt, &x, 1), weights: random(rt, &weights, 2) }
        })
    }

    fn submit(&self, rt: &Runtime) -> Result<Tensor> {
        let (operation, [x, weights, out]) = match self.is_product {
            true => ("matmul", ["a", "b", "c"]),
            false => ("conv2d", ["x", "weight", "out"]),
        };
        let job = rt.job(operation).arg(x, &self.x).arg(weights, &self.weights);
        job.constrain(&Constraints::new().devices(["cpu"])).call()?.tensor(out)
    }

    /// Compares a sample of the outputs with f64.
    fn check(&self, out: &Tensor, weights: &[f64]) {
        let x = values(&self.x);
        for (at, got) in values(out).into_iter().enumerate().step_by(13) {
            let term = |input: usize, tap: usize| match self.is_product {
                true => {
                    let (row, col) = (at / Self::OUTPUTS, at % Self::OUTPUTS);
                    x[row * Self::INPUTS + input] * weights[input * Self::OUTPUTS + col]
                }
                false => {
                    let (row, col) = (at % 49 / 7 + tap / 3, at % 7 + tap % 3);
                    x[input * 81 + row * 9 + col]
                        * weights[(at / 49 * Self::INPUTS + input) * 9 + tap]
                }
            };
            let taps = if self.is_product { 1 } else { 9 };
            let exact: f64 = (0..Self::INPUTS * taps).map(|it| term(it / taps, it % taps)).sum();
            assert!((got - exact).abs() < 1e-4, "{got} for {exact} at {at}");
        }
    }

    /// Runs it until it has a copy. Every job must give the same bits.
    fn check_repeated(&self, rt: &Runtime) {
        let outputs = [(); JOBS].map(|()| self.submit(rt).unwrap());
        self.check(&outputs[0], &values(&self.weights));
        assert!(outputs.iter().all(|out| values(out) == values(&outputs[0])));
        assert!(packed_bytes(rt) > 0);
    }
}

fn random(rt: &Runtime, shape: &[usize], seed: u64) -> Tensor {
    rt.tensor(shape, &signed(shape.iter().product(), seed)).unwrap()
}

fn packed_bytes(rt: &Runtime) -> u64 {
    rt.memory_use("cpu").unwrap().bytes
}

fn negate<'a>(rt: &'a Runtime, tensor: &'a Tensor) -> JobBuilder<'a> {
    rt.job("scale").arg("x", tensor).arg("factor", -1.0).arg("out", tensor)
}

#[test]
fn every_kind_of_write_replaces_the_copy_and_a_drop_frees_it() {
    let rt = on("cpu").devices(["cpu", "gpu0"]).mode(Mode::Frozen).build().unwrap();
    for layer in Layer::both(&rt) {
        let (weights, len) = (&layer.weights, layer.weights.shape().iter().product::<usize>());
        let negate_on = |device: &str, tensor: &Tensor| {
            negate(&rt, tensor).constrain(&Constraints::new().devices([device])).submit().map(drop)
        };
        let writes: [&dyn Fn() -> Result<()>; 6] = [
            &|| weights.write(&signed(len, 3)),
            &|| weights.rows(..1)?.write(&signed(len / weights.shape()[0], 4)),
            &|| negate_on("cpu", weights),
            &|| negate_on("cpu", &weights.rows(5..40)?),
            &|| negate_on("cpu", &weights.narrow(1, 2, 30)?),
            &|| negate_on("gpu0", weights),
        ];
        layer.check_repeated(&rt);
        let bytes = packed_bytes(&rt);
        for write in writes {
            write().unwrap();
            layer.check_repeated(&rt);
            until("only one copy is left", || packed_bytes(&rt) == bytes);
        }
        drop(layer);
        until("the copy is freed", || packed_bytes(&rt) == 0);
    }
}

#[test]
fn overlapping_views_of_one_tensor_have_a_copy_each() {
    let rt = frozen("cpu");
    for mut layer in Layer::both(&rt) {
        let mut shape = layer.weights.shape().to_vec();
        let rows = shape[0];
        shape[0] += 1;
        let all = random(&rt, &shape, 5);
        for first in [0, 1, 0] {
            layer.weights = all.rows(first..first + rows).unwrap();
            layer.check_repeated(&rt);
        }
    }
}

#[test]
fn a_graph_that_writes_its_weights_reads_the_new_ones() {
    let rt = frozen("cpu");
    for layer in Layer::both(&rt) {
        let mut weights = values(&layer.weights);
        let recording = rt.record("step").unwrap();
        let before = [(); JOBS].map(|()| layer.submit(&rt).unwrap());
        negate(&rt, &layer.weights).submit().unwrap();
        let after = layer.submit(&rt).unwrap();
        let names = Vec::from_iter((0..JOBS).map(|job| format!("before{job}")));
        let outputs = names.iter().map(String::as_str).zip(&before).chain([("after", &after)]);
        let graph = recording.finish(&Vec::from_iter(outputs)).unwrap();
        for _ in 0..3 {
            let outputs = graph.replay().call().unwrap();
            names.iter().for_each(|name| layer.check(&outputs.tensor(name).unwrap(), &weights));
            weights.iter_mut().for_each(|weight| *weight = -*weight);
            layer.check(&outputs.tensor("after").unwrap(), &weights);
        }
        assert!(rt.memory_use("cpu").unwrap().peak_bytes > 0);
    }
}

#[test]
fn weights_that_change_at_every_step_get_no_copy_from_jobs_or_trials() {
    let rt = on("cpu").build().unwrap();
    let [product, _] = Layer::both(&rt);
    let weights = signed(Layer::INPUTS * Layer::OUTPUTS, 6);
    until("there have been trials", || {
        product.weights.write(&weights).unwrap();
        let [_, second] = [(); 2].map(|()| product.submit(&rt).unwrap());
        second.read::<f32>().unwrap();
        rt.statistics().unwrap().trials >= 3
    });
    assert_eq!(rt.memory_use("cpu").unwrap().peak_bytes, 0);
}

#[test]
fn shared_weights_have_no_copy_whether_they_are_exported_or_imported() {
    let rt = frozen("cpu");
    for mut layer in Layer::both(&rt) {
        layer.check_repeated(&rt);
        let len = layer.weights.shape().iter().product();
        // SAFETY: each job has ended before the test writes the memory.
        let memory = unsafe { layer.weights.export(MemoryLocation::Host) }.unwrap();
        let again =
            SharedMemory::new(MemoryLocation::Host, memory.address, DType::F32, memory.shape);
        // SAFETY: the same, and the export's owner outlives the jobs.
        let imported = unsafe { rt.import(again) }.unwrap();
        for (seed, weights) in [(3, layer.weights.clone()), (4, imported)] {
            layer.weights = weights;
            (0..JOBS).for_each(|_| _ = values(&layer.submit(&rt).unwrap()));
            let (new, start) =
                (signed(len, seed), std::ptr::with_exposed_provenance_mut::<f32>(memory.address));
            // SAFETY: the memory holds as many floats, and no job is running.
            unsafe { start.copy_from(new.as_ptr(), len) };
            layer.check(
                &layer.submit(&rt).unwrap(),
                &Vec::from_iter(new.into_iter().map(f64::from)),
            );
            assert_eq!(packed_bytes(&rt), 0);
        }
    }
}
