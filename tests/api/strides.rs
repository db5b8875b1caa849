//! Strided views and broadcasting, against plain index loops.

use std::sync::Arc;

use fastrand::Rng;
use kernelyard::{CpuCall, DType, ErrorKind, Mode, Result, Runtime, Sequence, Tensor, bf16, f16};
use parking_lot::Mutex;

use crate::support::{
    all_devices, assert_has, frozen, frozen_on_each, gpus, message, on, signed, values,
};

/// A view, and where each of its elements lies in its whole tensor.
#[derive(Clone)]
pub struct Tracked {
    pub tensor: Tensor,
    positions: Vec<usize>,
}

pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |all, &size| {
        all.iter().flat_map(|outer| (0..size).map(move |at| [outer, &[at][..]].concat())).collect()
    })
}

impl Tracked {
    pub fn whole(tensor: &Tensor) -> Self {
        Self { tensor: tensor.clone(), positions: (0..tensor.shape().iter().product()).collect() }
    }

    /// `source` turns an index of `view` into an index of this one.
    fn then(&self, view: Result<Tensor>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        let (tensor, shape) = (view.unwrap(), self.tensor.shape());
        let flat =
            |index: Vec<usize>| index.iter().zip(shape).fold(0, |all, (at, size)| all * size + at);
        let positions =
            indices(tensor.shape()).into_iter().map(|index| self.positions[flat(source(index))]);
        Self { positions: positions.collect(), tensor }
    }

    fn slice(&self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        let range = self.tensor.slice(axis, start..start + len).unwrap();
        self.then(range.step_by(axis, step), |mut index| {
            let along = index[axis] * step.unsigned_abs();
            index[axis] = if step > 0 { start + along } else { start + len - 1 - along };
            index
        })
    }

    fn permute(&self, axes: &[usize]) -> Self {
        self.then(self.tensor.permute(axes), |index| {
            let mut source = index.clone();
            axes.iter().zip(index).for_each(|(&axis, at)| source[axis] = at);
            source
        })
    }

    fn broadcast_to(&self, shape: &[usize]) -> Self {
        let own = self.tensor.shape();
        self.then(self.tensor.broadcast_to(shape), |index| {
            index[shape.len() - own.len()..].iter().zip(own).map(|(at, size)| at % size).collect()
        })
    }

    fn reshape(&self, shape: &[usize]) -> Option<Self> {
        Some(Self { tensor: self.tensor.reshape(shape).ok()?, positions: self.positions.clone() })
    }

    fn random_step(&self, random: &mut Rng) -> Self {
        let mut shape = self.tensor.shape().to_vec();
        let axis = random.usize(..shape.len());
        match random.u8(..6) {
            0 | 1 => self.permute(&shuffled(shape.len(), random)),
            2 if shape.len() < 4 => {
                let part =
                    (2..shape[axis]).find(|part| shape[axis].is_multiple_of(*part)).unwrap_or(1);
                shape[axis] /= part;
                shape.insert(axis, part);
                self.reshape(&shape).expect("an axis can always be split")
            }
            3 if axis > 0 => {
                shape[axis - 1] *= shape.remove(axis);
                self.reshape(&shape).unwrap_or_else(|| self.clone())
            }
            _ => {
                let start = random.usize(..=shape[axis] / 3);
                let len = shape[axis] - start - random.usize(..=(shape[axis] - start) / 3);
                self.slice(axis, start, len, [1, 1, 2, -1, -3][random.usize(..5)])
            }
        }
    }

    /// A random view of this shape, in a tensor with one axis.
    pub fn of_shape(&self, shape: &[usize], random: &mut Rng) -> Self {
        let order = shuffled(shape.len(), random);
        let steps = Vec::from_iter(shape.iter().map(|_| [1isize, 1, 1, 2, -1][random.usize(..5)]));
        let lengths = Vec::from_iter(
            order.iter().zip(&steps).map(|(&axis, step)| shape[axis] * step.unsigned_abs()),
        );
        let padded =
            Vec::from_iter(lengths.iter().map(|len| len + [0, 0, 1, 4][random.usize(..4)]));
        let len = padded.iter().product::<usize>();
        let start = random.usize(..=self.positions.len() - len);
        let start = [start, start / 16 * 16][random.usize(..2)];
        let mut view = self.slice(0, start, len, 1).reshape(&padded).unwrap();
        for axis in 0..shape.len() {
            view = view.slice(axis, 0, lengths[axis], steps[axis]);
        }
        let back = |axis: usize| order.iter().position(|&own| own == axis).unwrap();
        view.permute(&Vec::from_iter((0..shape.len()).map(back)))
    }

    pub fn pick<T: Clone>(&self, all: &[T]) -> Vec<T> {
        self.positions.iter().map(|&position| all[position].clone()).collect()
    }

    pub fn put<T>(&self, values: impl IntoIterator<Item = T>, all: &mut [T]) {
        self.positions.iter().zip(values).for_each(|(&position, value)| all[position] = value);
    }
}

fn shuffled(len: usize, random: &mut Rng) -> Vec<usize> {
    let mut order = Vec::from_iter(0..len);
    random.shuffle(&mut order);
    order
}

/// A runtime in which any job that needs a copy fails.
pub fn without_copies(device: &str) -> Runtime {
    let rt = frozen(device);
    let copies = rt
        .kernels()
        .list()
        .into_iter()
        .filter(|it| it.operation().name() == "kernelyard.strided_copy");
    copies.for_each(|kernel| _ = rt.remove(kernel.id()).unwrap());
    rt
}

#[test]
fn random_chains_of_views_read_and_write_only_their_own_elements_of_any_type() {
    let dtypes =
        [DType::U8, DType::F16, DType::F32, DType::F64, DType::Struct(3), DType::Struct(12)];
    for rt in frozen_on_each() {
        let mut random = Rng::with_seed(1);
        for round in 0..90 {
            let (dtype, shape) = (dtypes[round % 6], [[7, 9, 11], [8, 12, 16]][round / 6 % 2]);
            let elements = |count: usize, random: &mut Rng| -> Vec<Vec<u8>> {
                (0..count).map(|_| (0..dtype.size()).map(|_| random.u8(..)).collect()).collect()
            };
            let mut model = elements(shape.iter().product(), &mut random);
            let all = rt.tensor_from_bytes(shape, dtype, &model.concat()).unwrap();
            let view = (0..random.u8(1..6))
                .fold(Tracked::whole(&all), |view, _| view.random_step(&mut random));
            let context = format!("{rt:?}, round {round}");
            let repeated = view.broadcast_to(&[&[round % 3][..], view.tensor.shape()].concat());
            assert!(
                repeated.tensor.read_bytes().unwrap() == repeated.pick(&model).concat(),
                "{context}"
            );

            let new = elements(view.positions.len(), &mut random);
            view.tensor.write_bytes(&new.concat()).unwrap();
            view.put(new, &mut model);
            assert!(all.read_bytes().unwrap() == model.concat(), "{context}");
        }
    }
}

#[test]
fn random_jobs_on_views_that_may_overlap_equal_index_loops() {
    const LEN: usize = 4000;
    for rt in frozen_on_each() {
        let mut random = Rng::with_seed(2);
        let mut models = [(); 3].map(|()| Vec::from_iter((0..LEN).map(|_| random.i32(..))));
        let all = models.each_ref().map(|model| Tracked::whole(&rt.tensor([LEN], model).unwrap()));
        for round in 0..120 {
            let shape =
                Vec::from_iter((0..random.u8(1..4)).map(|_| [1, 3, 4, 5][random.usize(..4)]));
            let mut view = |shape: &[usize]| {
                let base = random.usize(..3);
                (base, all[base].of_shape(shape, &mut random))
            };
            let mut narrow = shape[round % shape.len()..].to_vec();
            narrow[0] = [narrow[0], 1][round / 4 % 2];
            let (rows, cols) = shape.split_at(shape.len() - 1);
            let is_sum = round % 4 == 3;
            let [a, b, out] =
                [&shape[..], &narrow, if is_sum { rows } else { &shape }].map(&mut view);
            let (left, right) =
                (a.1.pick(&models[a.0]), b.1.broadcast_to(&shape).pick(&models[b.0]));
            let (job, results): (_, Vec<i32>) = if is_sum {
                let sum = |row: &[i32]| row.iter().fold(0i32, |sum, &x| sum.wrapping_add(x));
                (rt.job("sum_rows").arg("x", &a.1.tensor), left.chunks(cols[0]).map(sum).collect())
            } else {
                let job = rt.job("sub").arg("a", &a.1.tensor).arg("b", &b.1.tensor);
                (job, left.iter().zip(right).map(|(a, b)| a.wrapping_sub(b)).collect())
            };
            let job = job.arg("out", &out.1.tensor);
            match round % 5 {
                0 => drop(job.call().unwrap()),
                1 => drop(job.prepare().unwrap().submit().unwrap()),
                2 => drop(Sequence::from_iter([job.prepare().unwrap()]).submit().unwrap()),
                _ => drop(job.submit().unwrap()),
            }
            out.1.put(results, &mut models[out.0]);
            if round % 10 == 9 {
                let got = all.each_ref().map(|it| it.tensor.read::<i32>().unwrap());
                assert!(got == models, "{rt:?}, by round {round}");
            }
        }
    }
}

#[test]
fn interleaved_views_are_updated_in_place_each_time_that_a_prepared_job_runs() {
    for rt in frozen_on_each() {
        let (mut model, grad) = (signed(5 * 14, 1), signed(7, 2));
        let (all, row) = (rt.tensor([5, 14], &model).unwrap(), rt.tensor([7], &grad).unwrap());
        let [param, velocity] =
            [0, 1].map(|first| all.slice(1, first..).unwrap().step_by(1, 2).unwrap());
        let job = rt
            .job("sgd")
            .arg("param", &param)
            .arg("grad", &row)
            .arg("lr", 0.5)
            .arg("momentum", 0.25);
        let step = job.clone().arg("velocity", &velocity).prepare().unwrap();
        let jobs = Sequence::from_iter([step.clone(), step.clone()]).submit().unwrap();
        let last = step.submit().unwrap();
        assert_eq!([jobs[1].id(), last.id()], [jobs[0].id() + 1, jobs[0].id() + 2]);
        assert!(["plain", "simd"].contains(&&*last.wait().unwrap().selection().chosen.kernel));
        for (index, [param, velocity]) in model.as_chunks_mut().0.iter_mut().enumerate() {
            for _ in 0..3 {
                *velocity = 0.25 * *velocity + grad[index % 7];
                *param -= 0.5 * *velocity;
            }
        }
        let got = all.read::<f32>().unwrap();
        assert!(got.iter().zip(model).all(|(got, exact)| (got - exact).abs() < 1e-5), "{rt:?}");

        let shared = all.slice(1, 6..13).unwrap();
        let error = message(job.arg("velocity", &shared).submit());
        assert_has(&error, &["sgd", "`param` and `velocity` overlap"]);
    }
}

#[test]
fn formulas_read_broadcast_and_permuted_inputs_of_every_width_with_no_copy() {
    for rt in all_devices().into_iter().map(without_copies) {
        let mut random = Rng::with_seed(3);
        let numbers = Vec::from_iter((0..70_000).map(|_| random.i8(..)));
        let halves = Vec::from_iter(numbers.iter().map(|&number| f16::from(number)));
        let brains = Vec::from_iter(numbers.iter().map(|&number| bf16::from(number)));
        let longs = Vec::from_iter(numbers.iter().map(|&number| i64::from(number)));
        let len = [numbers.len()];
        let inputs = [
            rt.tensor(len, &numbers),
            rt.tensor(len, &halves),
            rt.tensor(len, &brains),
            rt.tensor(len, &longs),
        ];
        for (input, shape) in inputs
            .map(Result::unwrap)
            .iter()
            .flat_map(|it| [[8, 12], [5, 7], [257, 131]].map(|shape| (it, shape)))
        {
            let rows = input.rows(32..32 + 2 * shape[0] * shape[1]).unwrap();
            let wide = rows.reshape([shape[0], 2 * shape[1]]).unwrap();
            let left = wide.slice(1, ..shape[1]).unwrap();
            let turned =
                left.permute([1, 0]).unwrap().broadcast_to([2, shape[1], shape[0]]).unwrap();
            let at = |row: usize, col: usize| f64::from(numbers[32 + 2 * row * shape[1] + col]);
            let cast = |x| {
                values(
                    &rt.job("cast")
                        .arg("x", x)
                        .arg("U", DType::F32)
                        .call()
                        .unwrap()
                        .tensor("out")
                        .unwrap(),
                )
            };
            let exact = indices(&shape).into_iter().map(|index| at(index[0], index[1]));
            assert!(cast(&left).into_iter().eq(exact), "{rt:?} {left:?}");
            let exact = indices(turned.shape()).into_iter().map(|index| at(index[2], index[1]));
            assert!(cast(&turned).into_iter().eq(exact), "{rt:?} {turned:?}");
        }

        // The outputs take the shape that both inputs broadcast to, and a row may itself be a view.
        let column = rt.tensor([3, 1], &[10, 20, 30i32]).unwrap();
        let row = rt.tensor([4], &[1, 2, 3, 4i32]).unwrap().step_by(0, -2).unwrap();
        for operation in ["add", "add_row"] {
            let job = rt.job(operation).arg("a", &column).arg("b", &row);
            assert_eq!(job.output("out").unwrap().shape(), [3, 2]);
            let sums = job.call().unwrap().tensor("out").unwrap();
            assert_eq!(sums.read::<i32>().unwrap(), [14, 12, 24, 22, 34, 32]);
        }
        let mask = rt.tensor([2, 3], &[true, false, false, true, true, false]).unwrap();
        let mask = mask.permute([1, 0]).unwrap();
        let job = rt.job("where").arg("condition", &mask).arg("a", &column).arg("b", &row);
        let picked = job.call().unwrap().tensor("out").unwrap();
        assert_eq!(picked.read::<i32>().unwrap(), [10, 10, 4, 20, 4, 2]);
    }
}

#[test]
fn a_product_takes_transposed_views_with_no_copy() {
    let ([m, n, k], a, b) = ([5, 9, 7], signed(2 * 5 * 7, 1), signed(2 * 7 * 9, 2));
    for rt in all_devices().into_iter().map(without_copies) {
        let stored_a = rt.tensor([2, k, m], &a).unwrap().permute([0, 2, 1]).unwrap();
        // Transposed twice: once as a view, and once by its flag.
        let stored_b = rt.tensor([2, k, n], &b).unwrap().permute([0, 2, 1]).unwrap();
        let job = rt.job("batched_matmul").arg("a", &stored_a).arg("b", &stored_b).arg("b_t", true);
        let c = values(&job.call().unwrap().tensor("c").unwrap());
        for (got, index) in c.into_iter().zip(indices(&[2, m, n])) {
            let term =
                |at| a[(index[0] * k + at) * m + index[1]] * b[(index[0] * k + at) * n + index[2]];
            assert!((got - f64::from((0..k).map(term).sum::<f32>())).abs() < 1e-5, "{rt:?}");
        }
        let gaps = stored_a.slice(1, 1..).unwrap();
        let job = rt.job("batched_matmul").arg("a", &gaps).arg("b", &stored_b).arg("b_t", true);
        assert_has(&message(job.call()), &["batched_matmul: `a`", "kernelyard.strided_copy"]);
    }
}

#[test]
fn a_wrong_view_or_broadcast_is_refused_with_its_cause() {
    let rt = frozen("cpu");
    let (x, other) = (rt.zeros::<f32>([2, 3]).unwrap(), rt.zeros::<f32>([2]).unwrap());
    let (turned, repeated) = (x.permute([1, 0]).unwrap(), x.broadcast_to([4, 2, 3]).unwrap());
    let add = |[a, b, out]: [&Tensor; 3]| {
        message(rt.job("add").arg("a", a).arg("b", b).arg("out", out).submit())
    };
    let tangled = rt.zeros::<f32>([2; 9]).unwrap().permute([8, 7, 6, 5, 4, 3, 2, 1, 0]).unwrap();
    for (error, parts) in [
        (message(x.permute([0, 0])), &["[0, 0]", "once"][..]),
        (message(x.permute([0])), &["[0]", "[2, 3]"]),
        (message(x.slice(2, ..)), &["no axis 2"]),
        (message(x.slice(1, 2..4)), &["2..4", "3 of axis 1"]),
        (message(x.step_by(1, 0)), &["step"]),
        (message(x.broadcast_to([2, 6])), &["[2, 3]", "[2, 6]"]),
        (message(x.broadcast_to([1 << 50, 2, 3])), &["limit"]),
        (message(turned.reshape([6])), &["[3, 2]", "contiguous()"]),
        (message(repeated.write(&[0f32; 24])), &["broadcast"]),
        (message(tangled.read::<f32>()), &["too many axes"]),
        (add([&x, &other, &x]), &["add: `b`", "[2]", "`a`", "[2, 3]"]),
        (add([&x, &repeated, &x]), &["add: `out` is written", "[4, 2, 3]"]),
        (add([&x, &x, &repeated]), &["add: `out` is a broadcast view"]),
    ] {
        assert_has(&error, parts);
    }
    assert_eq!(x.step_by(1, isize::MIN).unwrap().shape(), [2, 1]);
    assert_eq!(turned.contiguous().unwrap().reshape([6]).unwrap().shape(), [6]);
    assert!(
        turned.slice(0, 3..).unwrap().step_by(1, -1).unwrap().read::<f32>().unwrap().is_empty()
    );
}

#[test]
fn a_job_and_its_copies_fail_and_heal_as_one() {
    for rt in frozen_on_each() {
        let (table, out) =
            (rt.tensor([2, 2], &[1, 2, 3, 4u32]).unwrap(), rt.zeros::<u32>([2, 2]).unwrap());
        let (indices, turned) =
            (rt.tensor([4], &[1, 9, 0, 9u32]).unwrap(), out.permute([1, 0]).unwrap());
        let gather = |first: usize| {
            let picked = indices.rows(first..).unwrap().step_by(0, 2).unwrap();
            let job = rt.job("gather").arg("table", &table).arg("indices", &picked);
            job.arg("out", &turned).submit().unwrap().wait()
        };
        assert_has(&message(gather(1)), &["`indices` holds 9"]);
        assert_has(&message(out.read::<u32>()), &["`indices` holds 9"]);

        // One poisoned output fails the whole job, and so poisons the other.
        let floats = [(); 2].map(|()| rt.zeros::<f32>([2, 2]).unwrap());
        rt.job("cast").arg("x", &out).arg("out", &floats[0]).submit().unwrap();
        let [param, velocity] = floats.each_ref().map(|it| it.slice(1, ..1).unwrap());
        let job =
            rt.job("sgd").arg("param", &param).arg("velocity", &velocity).arg("grad", &velocity);
        assert_has(&message(job.arg("lr", 1).submit().unwrap().wait()), &["holds 9"]);
        assert_has(&message(floats[1].read::<f32>()), &["holds 9"]);

        // A view of every element overwrites the whole tensor.
        gather(0).unwrap();
        assert_eq!(out.read::<u32>().unwrap(), [3, 1, 4, 2]);
    }
}

#[test]
fn a_job_with_copies_counts_once_at_the_admission_limit_and_is_cancelled_whole() {
    let gate = Arc::new(Mutex::new(()));
    let (hook, closed) = (gate.clone(), gate.lock());
    let rt = on("cpu").mode(Mode::Frozen).threads(1).admission_limit(200).build().unwrap();
    let file = crate::support::saxpy("[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true");
    let wait = move |_: &mut CpuCall<'_>| {
        drop(hook.lock());
        Ok(())
    };
    rt.register(file.function("f", "1", wait)).unwrap();
    let [x, y, z] = [(); 3].map(|()| rt.zeros::<f32>([4]).unwrap());
    let [odd_y, odd_z] = [&y, &z].map(|it| it.step_by(0, 2).unwrap());
    let half = x.rows(..2).unwrap();
    let job = |x, y| rt.job("saxpy").arg("x", x).arg("y", y).arg("a", 1).try_submit().unwrap();
    // More than a device is given at once.
    let earlier = Vec::from_iter((0..199).map(|_| job(&half, &odd_y).unwrap()));
    let last = job(&odd_y, &odd_z).unwrap();
    assert!(job(&half, &odd_y).is_none());
    assert!(last.cancel());

    drop(closed);
    earlier[198].wait().unwrap();
    assert_eq!(y.read::<f32>().unwrap(), [0.0; 4]);
    assert_eq!(z.read::<f32>().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn a_job_and_its_copies_run_where_its_tensors_are_pinned() {
    for gpu in gpus() {
        let rt = on(gpu).devices(["cpu", gpu]).mode(Mode::Frozen).build().unwrap();
        for pinned in 0..2 {
            let tensors = [rt.tensor([2, 3], &[1, 2, 3, 4, 5, 6i32]), rt.zeros::<i32>([6])];
            let [x, out] = tensors.map(Result::unwrap);
            [&x, &out][pinned].pin_to(gpu).unwrap();
            let (columns, odd) = (x.permute([1, 0]).unwrap(), out.step_by(0, 2).unwrap());
            let job = rt.job("sum_rows").arg("x", &columns).arg("out", &odd).submit().unwrap();
            assert_eq!(job.wait().unwrap().selection().chosen.device, gpu);
            assert_eq!(out.read::<i32>().unwrap(), [5, 0, 7, 0, 9, 0]);
        }
    }
}
