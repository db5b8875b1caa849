//! Prepared jobs and sequences.

use kernelyard::Sequence;

use crate::learning::{FAST, N, SLOW, shaders, slow_and_fast};
use crate::support::{DEVICES, assert_has, frozen, message, on, signed, until};

#[test]
fn a_sequence_runs_again_with_new_tensors_and_views_under_one_admission() {
    for device in DEVICES {
        let rt = on(device).admission_limit(1).build().unwrap();
        let (rows, sum) = (
            rt.tensor([10, 3], &Vec::from_iter((0..30).map(|x| x as f32))).unwrap(),
            rt.zeros::<f32>([1, 3]).unwrap(),
        );
        let step =
            |_| rt.job("add").arg("a", &sum).arg("b", &sum).arg("out", &sum).prepare().unwrap();
        let (mut sequence, mut expected) = (Sequence::from_iter((0..2).map(step)), [0.0; 3]);
        for row in 0..10 {
            sequence[1].set("b", &rows.rows(row..row + 1).unwrap());
            let jobs = sequence.submit().unwrap();
            assert_eq!(jobs[0].id() + 1, jobs[1].id());
            expected =
                std::array::from_fn(|column| 2.0 * expected[column] + (3 * row + column) as f32);
        }
        sequence[1].set("b", &rows);
        assert_has(&message(sequence.submit()), &["job 1 of the sequence", "`b`"]);
        assert_eq!(sum.read::<f32>().unwrap(), expected);
        assert!(Sequence::new().submit().unwrap().is_empty());
    }
}

#[test]
fn a_sequence_picks_up_a_better_kernel() {
    let rt = on("gpu").budget(1.0).build().unwrap();
    rt.register(slow_and_fast()).unwrap();
    let (x, y) = (rt.tensor([N], &signed(N, 1)).unwrap(), rt.zeros::<f32>([N]).unwrap());
    let sequence = Sequence::from_iter(
        [1, -1].map(|a| rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", a).prepare().unwrap()),
    );
    until("the fast kernel serves", || {
        sequence.submit().unwrap()[1].wait().unwrap().selection().chosen.kernel == "fast"
    });
    assert_eq!(y.read::<f32>().unwrap(), [0.0; N]);
}

#[test]
fn a_prepared_job_takes_new_scalars_and_never_runs_a_replaced_kernel() {
    let rt = frozen("gpu");
    let id = rt.register(shaders(FAST, &[])).unwrap()[0].id();
    let y = rt.zeros::<f32>([2]).unwrap();
    let x = rt.tensor([2], &[1f32, 2.0]).unwrap();
    let mut job = rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 1).prepare().unwrap();
    drop(x);
    job.submit().unwrap();
    job.set("a", 10).submit().unwrap();
    assert_eq!(y.read::<f32>().unwrap(), [11.0, 22.0]);
    rt.replace(shaders(&format!("{SLOW} y[i] = -1.0;"), &[])).unwrap();
    job.submit().unwrap();
    assert_eq!(y.read::<f32>().unwrap(), [-1.0; 2]);
    rt.remove(id).unwrap();
    assert_has(&message(job.submit()), &["saxpy"]);
}

#[test]
fn a_prepared_job_and_its_clone_change_apart() {
    let rt = frozen("cpu");
    let total = rt.zeros::<i32>([1]).unwrap();
    let add = rt.job("add_scalar").arg("a", &total).arg("b", 1).arg("out", &total);
    let mut original = add.prepare().unwrap();
    let (unchanged, mut clone) = (original.clone(), original.clone());
    clone.set("b", 10).submit().unwrap();
    original.set("b", 100).submit().unwrap();
    unchanged.submit().unwrap();
    clone.submit().unwrap();
    assert_eq!(total.read::<i32>().unwrap(), [121]);
}
