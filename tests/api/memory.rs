//! A GPU's memory: its limit, its pool and pins.

use kernelyard::{Mode, Runtime, Tensor};

use crate::support::{assert_has, frozen, gpus, message, on, saxpy, saxpy_shader, signed};

const LEN: usize = 16_384;
const BYTES: u64 = 4 * LEN as u64;

fn add(rt: &Runtime, [a, b, out]: [&Tensor; 3]) -> kernelyard::Job {
    rt.job("add").arg("a", a).arg("b", b).arg("out", out).submit().unwrap()
}

#[test]
fn a_working_set_of_twice_the_limit_is_right_and_the_limit_holds() {
    for gpu in gpus() {
        let rt = on(gpu).memory_limit(8 * BYTES).budget(1.0).build().unwrap();
        let mut model = Vec::from_iter((0..16).map(|seed| signed(LEN, seed)));
        let tensors = Vec::from_iter(model.iter().map(|values| rt.tensor([LEN], values).unwrap()));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let chosen @ [a, b, out] = [(); 3].map(|()| random.usize(..16));
            add(&rt, chosen.map(|index| &tensors[index]));
            model[out] = model[a].iter().zip(&model[b]).map(|(a, b)| a + b).collect();
        }
        assert!(
            tensors
                .iter()
                .zip(model)
                .all(|(tensor, values)| tensor.read::<f32>().unwrap() == values)
        );
        let used = rt.memory_use(gpu).unwrap();
        assert!(used.peak_bytes <= 8 * BYTES && used.evictions > 100, "{used:?}");
        drop(tensors);
        rt.shutdown().unwrap();
        assert_eq!(rt.memory_use(gpu).unwrap().bytes, 0);
    }
}

#[test]
fn a_job_past_the_limit_fails_with_both_sizes_and_others_go_on() {
    for gpu in gpus() {
        let rt = on(gpu).memory_limit(2 * BYTES).build().unwrap();
        let [a, b, c] = [1, 2, 3].map(|seed| rt.tensor([LEN], &signed(LEN, seed)).unwrap());
        assert_has(&message(add(&rt, [&a, &b, &c]).wait()), &["196608 bytes", "131072"]);
        let sum = rt.zeros::<f32>([LEN]).unwrap();
        add(&rt, [&a, &a, &sum]);
        assert_eq!(
            sum.read::<f32>().unwrap(),
            Vec::from_iter(signed(LEN, 1).iter().map(|a| 2.0 * a))
        );
    }
}

#[test]
fn a_recycled_buffer_shows_neither_its_old_data_nor_its_own_length() {
    for gpu in gpus() {
        let rt = frozen(gpu);
        let kernel = "[[kernel]]\nname = 'k'\nsource = 's'\nreference = true\nworkgroups = ['ceil_div(n, 64)']";
        rt.register(
            saxpy(kernel).source("s", saxpy_shader("y[i] += x[i] + f32(arrayLength(&y));")),
        )
        .unwrap();
        // All of these take buffers of one size.
        for len in [1024, 1001, 1013, 999] {
            let (x, y) = (rt.zeros::<f32>([len]).unwrap(), rt.zeros::<f32>([len]).unwrap());
            rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 0).submit().unwrap();
            assert_eq!(y.read::<f32>().unwrap(), vec![len as f32; len]);
        }
    }
}

#[test]
fn a_tensor_of_several_staging_pieces_goes_there_and_back() {
    for gpu in gpus() {
        let (rt, len) = (frozen(gpu), (9 << 20) + 3);
        let (values, zeros) = (signed(len, 1), rt.zeros::<f32>([len]).unwrap());
        let (x, out) = (rt.tensor([len], &values).unwrap(), rt.zeros::<f32>([len]).unwrap());
        add(&rt, [&x, &zeros, &out]);
        assert!(out.read::<f32>().unwrap() == values);
    }
}

#[test]
fn a_pinned_tensor_draws_its_jobs_to_its_device() {
    let rt = Runtime::builder().without_profile().mode(Mode::Frozen).build().unwrap();
    let [x, out] = [(); 2].map(|()| rt.tensor([4], &[1f32; 4]).unwrap());
    let device = || add(&rt, [&x, &x, &out]).wait().unwrap().selection().chosen.device.clone();
    x.pin_to("gpu0").unwrap();
    assert_eq!(device(), "gpu0");
    out.pin_to("cpu").unwrap();
    assert_eq!(device(), "cpu");
    out.unpin();
    assert_eq!((device().as_str(), out.read::<f32>().unwrap()), ("gpu0", vec![2.0; 4]));
    assert_has(&message(x.pin_to("gpu9")), &["gpu9"]);
}

#[test]
fn a_write_to_part_of_a_tensor_that_fills_the_limit_loses_nothing() {
    for gpu in gpus() {
        let rt = on(gpu).memory_limit(BYTES).build().unwrap();
        let (tensor, values) = (rt.zeros::<f32>([LEN]).unwrap(), signed(LEN, 1));
        tensor.rows(..9000).unwrap().write(&values[..9000]).unwrap();
        tensor.rows(9000..).unwrap().write(&values[9000..]).unwrap();
        assert!(tensor.read::<f32>().unwrap() == values);
    }
}
