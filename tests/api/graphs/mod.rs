//! Graphs: recording, replay and what goes wrong.

mod fusion;
mod random;

use kernelyard::{Graph, JobBuilder, Mode, Result, Runtime, Symbol, Tensor};

use crate::learning::{FAST, N, SLOW, shaders};
use crate::support::{
    all_devices, assert_has, frozen, frozen_on_each, message, on, saxpy_reference, saxpy_shader,
    signed, until,
};

fn out(job: JobBuilder<'_>) -> Result<Tensor> {
    job.call()?.tensor("out")
}

/// Records a function of the tensor `x` and the scalar `n`, which returns `y`.
fn record(
    rt: &Runtime,
    like: &Tensor,
    body: impl FnOnce(&Tensor, &Symbol) -> Result<Tensor>,
) -> Result<Graph> {
    let recording = rt.record("block")?;
    let y = body(&recording.tensor("x", like)?, &recording.scalar("n", 1)?)?;
    recording.finish(&[("y", &y)])
}

fn call(graph: &Graph, x: &Tensor, n: i64) -> Result<Tensor> {
    graph.replay().arg("x", x).arg("n", n).call()?.tensor("y")
}

/// `x + x`, and then `y += n * x` on that.
fn saxpy_graph(rt: &Runtime, x: &Tensor) -> Graph {
    let body = |x: &Tensor, n: &Symbol| {
        let y = out(rt.job("add").arg("a", x).arg("b", x))?;
        rt.job("saxpy").arg("x", x).arg("y", &y).arg("a", n).submit()?;
        Ok(y)
    };
    record(rt, x, body).unwrap()
}

#[test]
fn an_input_may_vary_along_the_axes_that_it_names_and_no_others() {
    for rt in frozen_on_each() {
        let weights = rt.tensor([3], &[1.0f32, 10.0, 100.0]).unwrap();
        let like = rt.zeros::<f32>([2, 3]).unwrap();
        let recording = rt.record("rows").unwrap();
        assert_has(&message(recording.varying_tensor("x", &like, &[2])), &["has no axis 2"]);
        let x = recording.varying_tensor("x", &like, &[0]).unwrap();
        let repeated = weights.broadcast_to_sizes(&x.sizes()).unwrap();
        let y = out(rt.job("dot_rows").arg("x", &x).arg("y", &repeated)).unwrap();
        let graph = recording.finish(&[("y", &y)]).unwrap();

        for rows in [5, 1, 2] {
            let values = Vec::from_iter((0..3 * rows).map(|it| it as f32));
            let x = rt.tensor([rows, 3], &values).unwrap();
            let y = graph.replay().arg("x", &x).call().unwrap().tensor("y").unwrap();
            let expected = values.chunks(3).map(|row| row[0] + 10.0 * row[1] + 100.0 * row[2]);
            assert_eq!(y.read::<f32>().unwrap(), Vec::from_iter(expected));
        }
        let wider = rt.zeros::<f32>([2, 4]).unwrap();
        assert_has(&message(graph.replay().arg("x", &wider).call()), &["was recorded with"]);
    }
}

#[test]
fn a_cache_grows_without_recording_again_and_no_result_is_overwritten() {
    for rt in frozen_on_each() {
        let (cache, row) = (rt.zeros::<f32>([9, 3]).unwrap(), rt.zeros::<f32>([1, 3]).unwrap());
        let graph = record(&rt, &row, |x, past| {
            let slot = cache.narrow(0, past, 1)?;
            rt.job("scale").arg("x", x).arg("factor", past + 0.5).arg("out", &slot).submit()?;
            out(rt.job("sum_rows").arg("x", &cache.narrow(0, 0, past + 1)?.permute([1, 0])?))
        })
        .unwrap();
        assert_eq!(cache.read::<f32>().unwrap(), [0.0; 27], "recording runs nothing");

        let row = |past: i64| [1.0, past as f32, -3.0];
        let results = Vec::from_iter(
            (0..9).map(|past| call(&graph, &rt.tensor([1, 3], &row(past)).unwrap(), past).unwrap()),
        );
        let mut sums = [0.0; 3];
        for (past, result) in (0..).zip(results) {
            sums = std::array::from_fn(|at| sums[at] + row(past)[at] * (past as f32 + 0.5));
            assert_eq!(result.read::<f32>().unwrap(), sums);
        }
    }
}

#[test]
fn threads_that_call_one_graph_each_get_the_results_of_their_own_inputs() {
    let rt = frozen("cpu");
    let graph = record(&rt, &rt.zeros::<f32>([5]).unwrap(), |x, n| {
        let doubled = out(rt.job("add").arg("a", x).arg("b", x))?;
        out(rt.job("sum_rows").arg("x", &doubled.narrow(0, n, 2)?))
    })
    .unwrap();
    let serve = |factor: f32| {
        let x = rt.tensor([5], &[1.0, 2.0, 4.0, 8.0, 16.0].map(|it| it * factor)).unwrap();
        for n in (0..400).map(|call| call / 3 % 4) {
            let sum = call(&graph, &x, n).unwrap().read::<f32>().unwrap();
            assert_eq!(sum, [6.0 * factor * (1 << n) as f32]);
        }
    };
    std::thread::scope(|scope| {
        [1.0, -3.0, 7.0].map(|factor| _ = scope.spawn(move || serve(factor)))
    });
}

/// On CUDA a library makes the product. Its result moves at each call, and the jobs around it do not.
#[test]
fn a_new_result_in_the_middle_of_a_long_replay_is_right_at_every_call() {
    for rt in frozen_on_each() {
        let calls = if rt.devices()[0].name.starts_with("cuda") { 300 } else { 3 };
        let swap = Vec::from_iter((0..16 * 16).map(|at| f32::from(at / 16 == (at % 16) ^ 1)));
        let swap = rt.tensor([16, 16], &swap).unwrap();
        let product = |x: &Tensor| rt.job("matmul").arg("a", x).arg("b", &swap).call()?.tensor("c");
        let five = |x: &Tensor| (0..5).try_fold(x.clone(), |x, _| product(&x));
        let recording = rt.record("middle").unwrap();
        let middle = five(&five(&recording.tensor("x", &swap).unwrap()).unwrap()).unwrap();
        let last = five(&five(&product(&middle).unwrap()).unwrap()).unwrap();
        let graph = recording.finish(&[("middle", &middle), ("last", &last)]).unwrap();

        let values = |call: usize| Vec::from_iter((0..256).map(|at| (at + 3 * call) as f32));
        let results = Vec::from_iter((0..calls).map(|call| {
            let x = rt.tensor([16, 16], &values(call)).unwrap();
            let outputs = graph.replay().arg("x", &x).call().unwrap();
            outputs.job().wait().unwrap();
            outputs
        }));
        for (call, outputs) in results.iter().enumerate() {
            let read = |name| outputs.tensor(name).unwrap().read::<f32>().unwrap();
            assert_eq!(read("middle"), values(call));
            assert_eq!(read("last"), Vec::from_iter((0..256).map(|at| values(call)[at ^ 1])));
        }
    }
}

#[test]
fn jobs_that_differ_only_in_their_views_each_read_their_own() {
    for rt in frozen_on_each() {
        let values = [1, 2].map(|seed| signed(3 * 8, seed));
        let [x, y] = values.each_ref().map(|it| rt.tensor([3, 8], it).unwrap());
        let recording = rt.record("views").unwrap();
        let inputs = [("x", &x), ("y", &y)].map(|(name, it)| recording.tensor(name, it).unwrap());
        let places = [(0, 0), (1, 0), (1, 3), (0, 3)];
        let results = places.map(|(input, start)| {
            let view = inputs[input].slice(1, start..start + 5).unwrap();
            out(rt.job("scale").arg("x", &view).arg("factor", 2.0)).unwrap()
        });
        let names = ["a", "b", "c", "d"];
        let graph = recording.finish(&Vec::from_iter(names.into_iter().zip(&results))).unwrap();
        let outputs = graph.replay().arg("x", &y).arg("y", &x).call().unwrap();
        for (name, (input, start)) in names.into_iter().zip(places) {
            let rows = values[1 - input].chunks(8).flat_map(|row| &row[start..start + 5]);
            let got = outputs.tensor(name).unwrap().read::<f32>().unwrap();
            assert_eq!(got, Vec::from_iter(rows.map(|it| 2.0 * it)), "{name}");
        }
    }
}

#[test]
fn no_job_of_a_replay_without_weight_is_timed() {
    let rt = on("cpu").build().unwrap();
    let x = rt.tensor([999], &signed(999, 1)).unwrap();
    let graph = record(&rt, &x, |x, _| out(rt.job("relu").arg("x", x))).unwrap();
    let samples_after = |weight| {
        let replay = graph.replay().weight(weight).arg("x", &x).arg("n", 1);
        replay.call().unwrap().job().wait().unwrap();
        graph.explain().unwrap()[0].selection.chosen.samples
    };
    assert!((0..20).all(|_| samples_after(0) == 0));
    until("a job is timed", || samples_after(1) > 0);
}

#[test]
fn temporaries_share_their_memory() {
    assert_shares(|x, _| Ok(x.clone()));
    assert_shares(|x, rows| x.narrow(0, 0, rows));
}

fn assert_shares(view: fn(&Tensor, &Symbol) -> Result<Tensor>) {
    let rt = frozen("gpu");
    let x = rt.tensor([64, 1024], &signed(64 << 10, 1)).unwrap();
    let graph = record(&rt, &x, |x, rows| {
        (0..40).try_fold(view(x, rows)?, |x, _| out(rt.job("transpose").arg("x", &x)))
    });
    let y = call(graph.as_ref().unwrap(), &x, 64).unwrap();
    assert_eq!(y.read::<f32>().unwrap(), x.read::<f32>().unwrap());
    let used = rt.memory_use(&rt.devices()[0].name).unwrap();
    assert!(used.peak_bytes < 6 * (256 << 10), "{used:?}");
}

#[test]
fn a_view_that_is_always_contiguous_is_not_copied() {
    let rt = frozen("cpu");
    let x = rt.zeros::<f32>([4]).unwrap();
    let graph = record(&rt, &x, |x, n| {
        let start = x.narrow(0, 0, n)?.contiguous()?;
        rt.job("fill").arg("out", &start).arg("value", 1).submit().map(|_| start)
    });
    call(&graph.unwrap(), &x, 2).unwrap();
    assert_eq!(x.read::<f32>().unwrap(), [1.0, 1.0, 0.0, 0.0]);
}

#[test]
fn contiguous_gives_a_view_or_a_copy_at_each_call_as_it_would_without_a_graph() {
    let rt = frozen("cpu");
    let new = || rt.tensor([2, 2], &[1.0f32, 2.0, 3.0, 4.0]).unwrap();
    let fill = |x: &Tensor| rt.job("fill").arg("out", x).arg("value", 9).submit();
    let double = |x: &Tensor| out(rt.job("scale").arg("x", x).arg("factor", 2));
    let part = |x: &Tensor, n: &Symbol| x.narrow(1, 0, n)?.contiguous();
    let read = |y: Result<Tensor>| y.unwrap().read::<f32>().unwrap();
    let agrees = |body: &dyn Fn(&Tensor, &Symbol) -> Result<Tensor>| {
        let graph = record(&rt, &new(), body).unwrap();
        for n in [1, 2, 0, 1] {
            assert_eq!(read(call(&graph, &new(), n)), read(body(&new(), &n.into())), "{n}");
        }
    };
    agrees(&|x, n| fill(&part(x, n)?).and_then(|_| double(x)));
    agrees(&|x, n| part(x, n).and_then(|part| fill(x).and_then(|_| double(&part))));
    agrees(&|x, n| part(&part(x, n)?, n).and_then(|part| fill(x).and_then(|_| double(&part))));
    agrees(&|x, n| fill(&part(&part(x, n)?, n)?).and_then(|_| double(x)));
    agrees(&|x, n| part(&double(x)?, n).and_then(|part| fill(&part).map(|_| part)));

    let whole = record(&rt, &new(), |x, _| fill(&x.contiguous()?).and(double(x))).unwrap();
    assert_eq!(read(call(&whole, &new(), 0)), [18.0; 4]);
    assert_has(
        &message(call(&whole, &new().permute([1, 0]).unwrap(), 0)),
        &["recorded as no copy"],
    );
}

#[test]
fn a_mistake_while_recording_is_named() {
    let (rt, other) = (frozen("cpu"), frozen("cpu"));
    let (x, foreign) = (rt.zeros::<f32>([4, 3]).unwrap(), other.zeros::<f32>([4, 3]).unwrap());
    let relu = |x: &Tensor| out(rt.job("relu").arg("x", x));
    let refused = |body: &dyn Fn(&Tensor, &Symbol) -> Result<Tensor>, parts: &[&str]| {
        assert_has(&message(record(&rt, &x, body)), parts);
        assert!(!rt.is_recording());
    };
    refused(&|x, _| relu(x)?.read::<f32>().and(relu(x)), &["while a graph is recorded"]);
    refused(&|_, _| x.read::<f32>().and(relu(&x)), &["while a graph is recorded"]);
    refused(&|_, _| relu(&foreign), &["`x`", "another runtime"]);
    refused(&|_, _| out(other.job("relu").arg("x", &foreign)), &["on another runtime"]);
    refused(&|x, _| foreign.read::<f32>().and(relu(x)), &["on another runtime"]);
    refused(&|x, _| Ok(x.clone()), &["the graph `block`", "no job was recorded"]);
    refused(&|x, _| rt.record("inner").and(relu(x)), &["already recording"]);
    refused(&|x, n| relu(&x.narrow(0, n / 0, 1)?), &["divides by zero"]);
    refused(&|x, n| relu(&x.reshape([x.narrow(0, 0, n)?.shape()[0], 12])?), &["use its `sizes`"]);

    let mut leaked = None;
    record(&rt, &x, |x, n| relu(&leaked.insert((relu(x)?, n.clone())).0)).unwrap();
    let (tensor, symbol) = leaked.unwrap();
    assert_has(&message(tensor.read::<f32>()), &["record"]);
    assert_has(&message(relu(&tensor)), &["record"]);
    assert_has(&message(x.narrow(0, symbol, 1)), &["only in the recording that made it"]);
}

#[test]
fn a_call_that_does_not_fit_is_refused_and_runs_nothing() {
    let (rt, other) = (frozen("cpu"), frozen("cpu"));
    let (x, counts) = (rt.tensor([3], &[1.0f32, 2.0, 4.0]).unwrap(), rt.zeros::<f32>([3]).unwrap());
    let graph = record(&rt, &x, |x, n| {
        rt.job("fill").arg("out", &counts).arg("value", n).submit()?;
        out(rt.job("relu").arg("x", &x.narrow(0, n, 2)?))
    })
    .unwrap();
    let (long, ints) = (rt.zeros::<f32>([4]).unwrap(), rt.zeros::<i32>([3]).unwrap());
    let replay = || graph.replay().arg("x", &x);
    for (result, part) in [
        (call(&graph, &long, 1).map(drop), "but the graph was recorded with"),
        (call(&graph, &ints, 1).map(drop), "but the graph was recorded with"),
        (call(&graph, &other.zeros::<f32>([3]).unwrap(), 1).map(drop), "another runtime"),
        (call(&graph, &x, 2).map(drop), "2..4"),
        (call(&graph, &x, -1).map(drop), "not -1"),
        (replay().call().map(drop), "the input `n` is missing"),
        (replay().arg("n", &x).call().map(drop), "`n` must be a scalar"),
        (replay().arg("x", &x).call().map(drop), "`x` is given twice"),
        (replay().arg("m", 1).call().map(drop), "there is no input `m`"),
    ] {
        assert_has(&message(result), &["the graph `block`", part]);
    }
    assert_eq!(counts.read::<f32>().unwrap(), [0.0; 3]);
    assert_eq!(call(&graph, &x, 1).unwrap().read::<f32>().unwrap(), [2.0, 4.0]);
}

#[test]
fn a_job_that_fails_is_named_and_poisons_all_that_the_graph_writes() {
    for rt in frozen_on_each() {
        let table = rt.tensor([2, 2], &[1.0f32, -2.0, -3.0, 4.0]).unwrap();
        let (before, index) = (rt.zeros::<f32>([5]).unwrap(), |at: u32| rt.tensor([1], &[at]));
        let graph = record(&rt, &index(0).unwrap(), |x, n| {
            rt.job("fill").arg("out", &before).arg("value", n).submit()?;
            let row = out(rt.job("gather").arg("table", &table).arg("indices", x))?;
            out(rt.job("transpose").arg("x", &out(rt.job("relu").arg("x", &row))?))
        })
        .unwrap();
        let outputs = graph.replay().arg("x", &index(2).unwrap()).arg("n", 7).call().unwrap();
        let named = ["job 2 of the graph `block`", "gather", "`indices`"];
        assert_has(&message(outputs.job().wait()), &named);
        assert_has(&message(outputs.tensor("y").unwrap().read::<f32>()), &named);
        assert_has(&message(before.read::<f32>()), &named);

        let y = call(&graph, &index(1).unwrap(), 8).unwrap();
        assert_eq!(y.read::<f32>().unwrap(), [0.0, 4.0]);
        assert_eq!(before.read::<f32>().unwrap(), [8.0; 5]);
    }
}

#[test]
fn a_graph_follows_a_new_winner_and_never_a_wrong_kernel() {
    let rt = on("gpu").budget(1.0).build().unwrap();
    let all = "ceil_div(n, 64)";
    rt.register(shaders(SLOW, &[("wrong", "y[i] = x[i];", all), ("fast", FAST, all)])).unwrap();
    let values = signed(N, 1);
    let x = rt.tensor([N], &values).unwrap();
    let graph = saxpy_graph(&rt, &x);
    until("`fast` serves the graph's second job", || {
        let y = call(&graph, &x, 2).unwrap().read::<f32>().unwrap();
        assert!(y.iter().zip(&values).all(|(y, x)| *y == 4.0 * x));
        graph.explain().unwrap()[1].selection.chosen.kernel == "fast"
    });
}

#[test]
fn a_graph_runs_the_kernel_that_has_been_reloaded() {
    let rt = frozen("gpu");
    let file = |body| saxpy_reference("s", saxpy_shader(body), "workgroups = ['ceil_div(n, 64)']");
    rt.register(file("y[i] += p.a * x[i];")).unwrap();
    let x = rt.tensor([2], &[1.0f32, 10.0]).unwrap();
    let graph = saxpy_graph(&rt, &x);
    assert_eq!(call(&graph, &x, 3).unwrap().read::<f32>().unwrap(), [5.0, 50.0]);
    rt.replace(file("y[i] -= p.a * x[i];")).unwrap();
    assert_eq!(call(&graph, &x, 3).unwrap().read::<f32>().unwrap(), [-1.0, -10.0]);
}

#[test]
fn a_graph_may_use_more_than_its_device_holds() {
    const LEN: usize = 1 << 16;
    for device in all_devices().into_iter().filter(|&it| it != "cpu") {
        let rt = on(device).mode(Mode::Frozen).memory_limit(6 * 4 * LEN as u64).build().unwrap();
        let terms = Vec::from_iter((1..=12).map(|term| rt.tensor([LEN], &[term as f32; LEN])));
        let x = rt.tensor([LEN], &Vec::from_iter((0..LEN).map(|at| at as f32))).unwrap();
        let graph = record(&rt, &x, |x, _| {
            let add = |sum, term: &Result<Tensor>| {
                out(rt.job("add").arg("a", &sum).arg("b", &term.clone()?))
            };
            terms.iter().try_fold(x.clone(), add)
        })
        .unwrap();
        for _ in 0..2 {
            let y = call(&graph, &x, 0).unwrap().read::<f32>().unwrap();
            assert!(y.iter().enumerate().all(|(at, &y)| y == at as f32 + 78.0), "{device}");
        }
    }
}
