//! The application's buffers as tensors, and tensors as its buffers.

use kernelyard::wgpu::BufferUsages;
use kernelyard::{ErrorKind, MemoryLocation, Runtime, Tensor};

use crate::application::Application;
use crate::support::{assert_has, message, signed};

fn add(rt: &Runtime, a: &Tensor, b: &Tensor, out: &Tensor) -> kernelyard::Result<()> {
    rt.job("add").arg("a", a).arg("b", b).arg("out", out).submit()?.enqueued()
}

#[test]
fn a_job_sees_what_the_application_wrote_before_it_and_the_application_sees_its_result() {
    let app = Application::plain();
    let (rt, n) = (app.frozen(), 1003);
    let [x, total] = [(); 2].map(|()| app.buffer(&vec![0f32; n]));
    let tensors = [&x, &total].map(|buffer| rt.import_buffer::<f32>(buffer, [n]).unwrap());
    let mut expected = vec![0f32; n];
    for round in 0..12 {
        let values = signed(n, round);
        app.queue.write_buffer(&x, 0, bytemuck::cast_slice(&values));
        add(&rt, &tensors[0], &tensors[1], &tensors[1]).unwrap();
        expected.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        if round % 3 == 2 {
            assert_eq!(app.read::<f32>(&total), expected);
        }
    }
    assert_eq!(tensors[1].read::<f32>().unwrap(), expected);
    assert_eq!(tensors[1].location(), MemoryLocation::Wgpu);
}

#[test]
fn ranges_of_one_buffer_may_be_inputs_and_outputs_and_no_byte_outside_them_changes() {
    let app = Application::plain();
    let (rt, mut expected) = (app.frozen(), signed(400, 1));
    let buffer = app.buffer(&expected);
    let at = |first: u64, n: usize| {
        rt.import_buffer_slice::<f32>(buffer.slice(4 * first..), [n]).unwrap()
    };
    // Apart, and then with an output that overlaps an input in part.
    for (a, b, out, n) in [(0, 64, 192, 37), (64, 256, 128, 101)] {
        add(&rt, &at(a, n), &at(b, n), &at(out, n)).unwrap();
        let [a, b, out] = [a, b, out].map(|first| first as usize);
        let sums = Vec::from_iter((0..n).map(|i| expected[a + i] + expected[b + i]));
        expected[out..][..n].copy_from_slice(&sums);
        assert_eq!(app.read::<f32>(&buffer), expected);
    }

    let bytes = app.buffer(&[7u8; 12]);
    rt.import_buffer::<u8>(&bytes, [5]).unwrap().write(&[1u8, 2, 3, 4, 5]).unwrap();
    assert_eq!(app.read::<u8>(&bytes), [1, 2, 3, 4, 5, 7, 7, 7, 7, 7, 7, 7]);
}

#[test]
fn a_graph_replays_on_imported_buffers() {
    let app = Application::full();
    let (rt, buffer) = (app.frozen(), app.buffer(&[1.0f32, -2.0, 0.5]));
    let x = rt.import_buffer::<f32>(&buffer, [3]).unwrap();
    let recording = rt.record("doubling").unwrap();
    (0..3)
        .for_each(|_| _ = rt.job("add").arg("a", &x).arg("b", &x).arg("out", &x).submit().unwrap());
    let graph = recording.finish(&[]).unwrap();
    (0..2).for_each(|_| graph.replay().call().unwrap().job().enqueued().unwrap());
    assert_eq!(app.read::<f32>(&buffer), [64.0, -128.0, 32.0]);
}

#[test]
fn a_tensors_buffer_shows_each_later_job_and_is_never_reused() {
    let app = Application::plain();
    let rt = app.frozen();
    let x = rt.tensor([2, 4], &[1.0f32, -2.0, 3.0, -4.0, 5.0, -6.0, 7.0, -8.0]).unwrap();
    let y = rt.job("relu").arg("x", &x).call().unwrap().tensor("out").unwrap();
    let shared = y.export_buffer().unwrap();
    assert!(shared.buffer.usage().contains(BufferUsages::VERTEX | BufferUsages::INDIRECT));
    assert_eq!(app.read::<f32>(&shared.buffer), [1.0, 0.0, 3.0, 0.0, 5.0, 0.0, 7.0, 0.0]);
    add(&rt, &x, &y, &y).unwrap();
    let row = y.rows(1..2).unwrap().export_buffer().unwrap();
    assert_eq!((&row.buffer, row.slice().offset(), row.size), (&shared.buffer, 16, 16));
    assert_has(&message(y.permute([1, 0]).unwrap().export_buffer()), &["strided"]);

    drop(y);
    for _ in 0..4 {
        rt.job("relu").arg("x", &x).call().unwrap().job().wait().unwrap();
    }
    rt.shutdown().unwrap();
    assert_eq!(app.read::<f32>(&shared.buffer), [2.0, -2.0, 6.0, -4.0, 10.0, -6.0, 14.0, -8.0]);
}

#[test]
fn a_bad_buffer_is_refused_by_name() {
    let (app, other) = (Application::plain(), Application::plain());
    let rt = app.frozen();
    let refusal = |buffer: &_, n: usize| message(rt.import_buffer::<f32>(buffer, [n]));
    let storage = |size, is_mapped| app.empty_buffer(size, BufferUsages::STORAGE, is_mapped);

    assert_has(&refusal(&app.empty_buffer(64, BufferUsages::VERTEX, false), 4), &["`STORAGE`"]);
    assert_has(&refusal(&storage(64, false), 17), &["too short", "68", "64"]);
    assert_has(&message(rt.import_buffer::<u8>(&storage(6, false), [6])), &["too short", "8"]);
    let large = storage(1024, false);
    assert_has(
        &message(rt.import_buffer_slice::<f32>(large.slice(4..), [4])),
        &["misaligned", "256"],
    );
    assert_has(&message(rt.import_buffer_slice::<f32>(large.slice(256..260), [4])), &["too short"]);
    assert_has(&refusal(&storage(64, true), 4), &["'mine'", "mapped"]);
    large.destroy();
    assert_has(&refusal(&large, 4), &["'mine'", "destroyed"]);
    assert_has(&refusal(&other.buffer(&[0f32; 4]), 4), &["Device"]);

    let alone = Runtime::builder().devices(["cpu"]).without_profile().build().unwrap();
    assert_has(&message(alone.import_buffer::<f32>(&storage(64, false), [4])), &["`wgpu_device`"]);
    let mixed = app.builder().wgpu_device(app.device.clone(), other.queue.clone());
    assert_has(&message(mixed.build()), &["queue"]);
}

#[test]
fn a_buffer_that_is_destroyed_or_mapped_later_fails_only_the_jobs_on_it() {
    let app = Application::new(|_| kernelyard::wgpu::DeviceDescriptor {
        required_features: kernelyard::wgpu::Features::MAPPABLE_PRIMARY_BUFFERS,
        ..Default::default()
    });
    let rt = app.builder().budget(1.0).build().unwrap();
    let (own, good) = (rt.tensor([4], &[1f32, 2.0, 3.0, 4.0]).unwrap(), app.buffer(&[0f32; 4]));
    let total = rt.import_buffer::<f32>(&good, [4]).unwrap();
    // With earlier jobs its bind group is cached, so the fault shows only at the submit.
    for (earlier_jobs, is_mapped) in [(0, false), (5, false), (5, true)] {
        let buffer = app.empty_buffer(16, BufferUsages::STORAGE | BufferUsages::MAP_READ, false);
        let b = rt.import_buffer::<f32>(&buffer, [4]).unwrap();
        (0..earlier_jobs).for_each(|_| add(&rt, &own, &b, &total).unwrap());
        if is_mapped {
            buffer.map_async(kernelyard::wgpu::MapMode::Read, .., |_| {});
        } else {
            buffer.destroy();
        }
        let error = add(&rt, &own, &b, &total).unwrap_err();
        assert_has(
            &error.to_string(),
            &["`b`", "'mine'", if is_mapped { "mapped" } else { "destroyed" }],
        );
        assert_eq!(error.kind(), ErrorKind::Call);
        add(&rt, &own, &own, &total).unwrap();
        assert_eq!(app.read::<f32>(&good), [2.0, 4.0, 6.0, 8.0]);
    }
    assert!(rt.quarantines().is_empty());
}
