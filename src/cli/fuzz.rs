//! No damaged table, workload or array makes a reader panic.

#[path = "../../tests/support/mutate.rs"]
mod mutate;

use std::path::Path;

use kernelyard::Runtime;

use crate::npy::Array;
use crate::{timings, workload};

fn fuzz(samples: &[&[u8]], read: impl Fn(&Runtime, &Path) -> bool) {
    let runtime = Runtime::builder().devices(["cpu"]).without_profile().build().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    mutate::fuzz(samples, |contents| {
        std::fs::write(&path, contents).unwrap();
        read(&runtime, &path)
    });
}

#[test]
fn tables_and_workloads() {
    let samples: [&[u8]; 5] = [
        b"set,m,n,k,a_t\ntraining,1,2,3,yes\n\n\"a, b\",40,5.0,6,0\n",
        b"Shapes;;\r\nM;N;K\r\n7;8;9\r\nTotal;8;9\r\n",
        b"x,mode,time_ms,stddev_ms\n1,fast,0.5,0.01\n2,slow,nan,\n",
        b"x;a_ms;b_ms\n1;1.234,5;2,5\n16;-;3\n",
        b"[[shape]]\nop = 'matmul'\nm = 1\nn = 2\nk = 3\nb_t = true\n",
    ];
    fuzz(&samples, |runtime, path| {
        let shapes = [Some("matmul"), None]
            .map(|operation| workload::load(runtime, Some(path), operation, &[]).is_ok());
        timings::read(path).is_ok() || shapes.contains(&true)
    });
}

#[test]
fn arrays() {
    let headers = [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }",
        "{'descr': '>f2', 'fortran_order': True, 'shape': (2, 1, 5), }",
    ];
    let samples = headers.map(|header| format!("{header:117}\n{:99}", "").into_bytes());
    let samples = samples.map(|rest| [b"\x93NUMPY\x01\x00\x76\x00".as_slice(), &rest].concat());
    fuzz(&samples.each_ref().map(Vec::as_slice), |runtime, path| {
        let array = Array::read(path, &runtime.operation("add").unwrap().tensors()[0]);
        array.and_then(|array| array.to_tensor(runtime)).is_ok()
    });
}
