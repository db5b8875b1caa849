//! Views, and host writes.

use kernelyard::{KernelFile, Runtime, Tensor};

use crate::support::{all_devices, assert_has, frozen, gpus, message, signed};

fn add(rt: &Runtime, [a, b, out]: [&Tensor; 3]) {
    rt.job("add").arg("a", a).arg("b", b).arg("out", out).submit().unwrap();
}

#[test]
fn jobs_and_writes_on_views_at_any_offset_equal_loops_over_slices() {
    const LEN: usize = 700;
    for device in all_devices() {
        let (rt, mut random) = (frozen(device), fastrand::Rng::with_seed(3));
        let mut model = [signed(LEN, 1), signed(LEN, 2)];
        let tensors = model.each_ref().map(|values| rt.tensor([LEN], values).unwrap());
        for round in 0..200 {
            // Multiples of 64 elements can be bound in place, and the others cannot.
            let len = [64, 128, 60, random.usize(..300)][random.usize(..4)];
            let mut window = || {
                let start = random.usize(..=LEN - len);
                (random.usize(..2), [start, start / 64 * 64, LEN - len][random.usize(..3)])
            };
            let windows @ [a, b, out] = [(); 3].map(|()| window());
            let views =
                windows.map(|(tensor, start)| tensors[tensor].rows(start..start + len).unwrap());
            let slice = |(tensor, start): (usize, usize)| &model[tensor][start..][..len];
            let values = match round % 4 {
                0 => signed(len, round),
                _ => slice(a).iter().zip(slice(b)).map(|(a, b)| a + b).collect(),
            };
            match round % 4 {
                0 => views[2].write(&values).unwrap(),
                _ => add(&rt, views.each_ref()),
            }
            model[out.0][out.1..][..len].copy_from_slice(&values);
            if round % 7 == 0 {
                assert_eq!(
                    views[0].read::<f32>().unwrap(),
                    model[a.0][a.1..][..len],
                    "{device} {round}"
                );
            }
        }
        assert_eq!(tensors.map(|tensor| tensor.read::<f32>().unwrap()), model, "{device}");
    }
}

#[test]
fn bytes_are_written_read_and_bound_at_every_alignment() {
    for gpu in gpus() {
        let toml = "[operation]\nname = 'pair'\nargs = [
        { name = 'x', access = 'read', type = 'u8', shape = ['n'] },
        { name = 'same', access = 'write', type = 'u8', shape = ['n'] },
        { name = 'flipped', access = 'write', type = 'u8', shape = ['n'] }]
        [[kernel]]\nname = 'words'\nsource = 's'\nreference = true\nworkgroups = [1]";
        let shader = "@group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> same: array<u32>;
        @group(0) @binding(2) var<storage, read_write> flipped: array<u32>;
        @compute @workgroup_size(1) fn main() {
            for (var i = 0u; i < arrayLength(&x); i++) { same[i] = x[i]; flipped[i] = ~x[i]; }
        }";
        let rt = frozen(gpu);
        rt.register(KernelFile::from_text("pair.toml", toml).source("s", shader)).unwrap();
        let (all, mut model) = (rt.zeros::<u8>([61]).unwrap(), [0u8; 61]);
        for (start, len) in (0..6).flat_map(|start| (1..10).map(move |len| (start, len))) {
            let starts = [start, 17 + 2 * start, 61 - len];
            let [x, same, flipped] = starts.map(|start| all.rows(start..start + len).unwrap());
            let values =
                Vec::from_iter((0..len).map(|index| (37 * index + 11 * start + len) as u8));
            x.write(&values).unwrap();
            let job = rt.job("pair").arg("x", &x).arg("same", &same);
            job.clone().arg("flipped", &flipped).submit().unwrap();
            for (start, mask) in starts.into_iter().zip([0, 0, 255]) {
                (0..len).for_each(|index| model[start + index] = values[index] ^ mask);
            }
            assert_eq!(same.read::<u8>().unwrap(), values);
            assert_eq!(all.read::<u8>().unwrap(), model);
            let shifted = all.rows(starts[1] + len - 1..starts[1] + 2 * len - 1).unwrap();
            assert_has(
                &message(job.arg("flipped", &shifted).submit()),
                &["`same` and `flipped` overlap"],
            );
        }
    }
}

#[test]
fn a_job_sees_the_values_from_before_a_write_that_follows_it() {
    for device in all_devices() {
        let rt = frozen(device);
        let (x, sums) = (rt.zeros::<f32>([64]).unwrap(), rt.zeros::<f32>([50, 64]).unwrap());
        for row in 0..50 {
            x.write(&[row as f32; 64]).unwrap();
            add(&rt, [&x, &x, &sums.rows(row..=row).unwrap().reshape([64]).unwrap()]);
        }
        let expected = Vec::from_iter((0..50 * 64).map(|index| (index / 64 * 2) as f32));
        assert_eq!(sums.read::<f32>().unwrap(), expected);
    }
}

#[test]
fn a_view_outlives_its_tensor_and_a_wrong_one_is_refused() {
    let tensor = frozen("cpu").tensor([3, 2], &[1, 2, 3, 4, 5, 6i32]).unwrap();
    assert_has(&message(tensor.rows(2..4)), &["2..4", "3"]);
    assert_has(&message(tensor.rows(..=usize::MAX)), &["not among"]);
    assert_has(&message(tensor.reshape([4, 2])), &["[4, 2]", "[3, 2]"]);
    assert_has(&message(tensor.write(&[1i32])), &["6 values", "1 were"]);
    assert_has(&message(tensor.write(&[1f32; 6])), &["i32", "f32"]);
    let view = tensor.rows(1..).unwrap().reshape([4]).unwrap().rows(..3).unwrap();
    drop(tensor);
    assert_eq!(view.read::<i32>().unwrap(), [3, 4, 5]);
}
