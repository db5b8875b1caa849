//! The timeline that Perfetto opens.

use kernelyard::Runtime;
use serde_json::Value;

use crate::learning::{N, serve, slow_and_fast};
use crate::support::{assert_has, frozen, gpus, message, on, signed, until};

fn finish(rt: &Runtime) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    assert_has(&message(rt.finish_trace(path.join("no/such/folder"))), &["cannot write the trace"]);
    rt.finish_trace(&path).unwrap();
    assert_eq!(message(rt.finish_trace(&path)), "no trace has been started");
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn events<'a>(trace: &'a Value, key: &str, value: &str) -> Vec<&'a Value> {
    trace["traceEvents"].as_array().unwrap().iter().filter(|event| event[key] == value).collect()
}

#[test]
fn it_has_each_job_and_transfer_on_its_devices_track_with_arrows_along_the_data() {
    let rt = Runtime::builder().without_profile().mode(kernelyard::Mode::Frozen).build().unwrap();
    rt.start_trace();
    let x = rt.tensor([N], &signed(N, 1)).unwrap();
    let [y, z] = [(); 2].map(|()| rt.zeros::<f32>([N]).unwrap());
    y.pin_to("gpu0").and(z.pin_to("cpu")).unwrap();
    rt.job("relu").arg("x", &x).arg("out", &y).submit().unwrap();
    rt.job("tanh").arg("x", &y).arg("out", &z).submit().unwrap().wait().unwrap();
    rt.shutdown().unwrap();

    let trace = finish(&rt);
    let (slices, processes) = (events(&trace, "ph", "X"), events(&trace, "name", "process_name"));
    let word = |text: &Value| text.as_str().unwrap().split([' ', '/']).next().unwrap().to_owned();
    let name = |at: &Value| {
        let slice = slices
            .iter()
            .find(|slice| (&slice["tid"], &slice["ts"]) == (&at["tid"], &at["ts"]))
            .unwrap();
        let process = processes.iter().find(|process| process["pid"] == slice["pid"]).unwrap();
        format!("{} on {}", word(&slice["name"]), word(&process["args"]["name"]))
    };
    let expected =
        ["compile on gpu0", "upload on gpu0", "relu on gpu0", "download on gpu0", "tanh on cpu"];
    assert_eq!(Vec::from_iter(slices.iter().map(|slice| name(slice))), expected);
    let arrows = events(&trace, "cat", "data");
    assert_eq!(
        Vec::from_iter(arrows.iter().map(|end| name(end))),
        [1, 2, 2, 3, 3, 4].map(|at| expected[at])
    );
    assert!(arrows.is_sorted_by_key(|end| end["ts"].as_f64()));
    assert_eq!(
        (&slices[1]["args"]["bytes"], &slices[4]["args"]["job"]),
        (&(4 * N).into(), &2.into())
    );
}

#[test]
fn trials_are_in_it_and_no_two_slices_of_a_track_overlap() {
    for gpu in gpus() {
        let (rt, x) = (on(gpu).budget(1.0).build().unwrap(), signed(N, 1));
        rt.register(slow_and_fast()).unwrap();
        rt.start_trace();
        until("the fast kernel serves", || serve(&rt, &x) == "fast");
        let trace = finish(&rt);
        assert!(!events(&trace, "name", "trial saxpy/fast").is_empty());
        let nanos = |time: &Value| (1e3 * time.as_f64().unwrap()).round() as u64;
        let slice =
            |slice: &Value| (slice["tid"].as_u64(), nanos(&slice["ts"]), nanos(&slice["dur"]));
        let mut slices = Vec::from_iter(events(&trace, "ph", "X").into_iter().map(slice));
        slices.sort_unstable();
        assert!(slices.is_sorted_by(|a, b| a.0 != b.0 || a.1 + a.2 <= b.1));
    }
}

#[test]
fn it_keeps_the_latest_hundred_thousand() {
    let rt = frozen("cpu");
    let [x, y] = [(); 2].map(|()| rt.zeros::<f32>([4]).unwrap());
    let job = rt.job("relu").arg("x", &x).arg("out", &y).prepare().unwrap();
    rt.start_trace();
    (0..100_500).for_each(|_| _ = job.submit().unwrap());
    rt.shutdown().unwrap();
    let trace = finish(&rt);
    let jobs = events(&trace, "cat", "job");
    assert_eq!((jobs.len(), &trace["otherData"]["dropped_spans"]), (100_000, &500.into()));
    assert_eq!(jobs[99_999]["args"]["job"], 100_500);
}
