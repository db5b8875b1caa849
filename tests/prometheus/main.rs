//! The metrics, as a scraper, a real Prometheus and a host's own recorder get them.

mod server;

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kernelyard::{
    CpuCall, Error, ErrorKind, KernelFile, Mode, Problem, Runtime, RuntimeBuilder, Tensor,
};
use serde_json::Value;
use server::{Prometheus, free_address, get};

const AWKWARD: &str = "a\\\"b\\\\n\n} 1\n";

fn start(builder: RuntimeBuilder) -> (Runtime, SocketAddr) {
    let address = free_address();
    (builder.metrics(address.port().to_string()).build().unwrap(), address)
}

fn frozen(devices: &[&str]) -> RuntimeBuilder {
    Runtime::builder().devices(devices.iter().copied()).without_profile().mode(Mode::Frozen)
}

fn scrape(address: SocketAddr) -> String {
    get(address, "/metrics").unwrap().1
}

fn series(text: &str) -> impl Iterator<Item = (&str, f64)> {
    let lines = text.lines().filter_map(|line| line.strip_prefix("kernelyard_")?.rsplit_once(' '));
    lines.map(|(key, value)| (key, value.parse().unwrap()))
}

/// The sum of a metric's series that have each of these in their labels.
fn total(text: &str, name: &str, labels: &[&str]) -> f64 {
    let own = series(text).filter(|(key, _)| {
        key.starts_with(&format!("{name}{{")) && labels.iter().all(|label| key.contains(label))
    });
    own.map(|(_, value)| value)
        .reduce(|a, b| a + b)
        .unwrap_or_else(|| panic!("there is no {name} {labels:?}"))
}

/// The operation `touch`, whose one kernel has this name and does this with its scalar `what`.
fn touch(
    kernel: &str,
    act: impl Fn(f64) -> kernelyard::Result<()> + Send + Sync + 'static,
) -> KernelFile {
    let toml = format!(
        "[operation]\nname = 'touch'
        args = [{{ name = 'x', access = 'write', type = 'f32', shape = ['n'] }}, {{ name = 'what', type = 'f32' }}]
        [[kernel]]\nname = {}\nfunction = 'f'\nreference = true",
        Value::from(kernel)
    );
    KernelFile::from_text("touch.toml", &toml)
        .function("f", "1", move |call: &mut CpuCall<'_>| act(call.float("what")?))
}

fn wait(gate: &OnceLock<()>) -> kernelyard::Result<()> {
    gate.wait();
    Ok(())
}

fn relu(rt: &Runtime, x: &Tensor) -> kernelyard::Job {
    rt.job("relu").arg("x", x).arg("out", x).submit().unwrap()
}

fn until(what: &dyn Fn() -> String, mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(180), "{}", what());
    }
}

#[test]
fn every_dashboard_query_and_every_documented_metric_has_data_and_promtool_passes_them() {
    let folder = tempfile::tempdir().unwrap();
    let (rt, address) = start(
        Runtime::builder().profile(folder.path().join("p.json")).memory_limit(1 << 30).budget(1.0),
    );
    let prometheus = Prometheus::start(address);
    rt.register(touch(AWKWARD, |_| Ok(()))).unwrap();
    let softmax =
        Problem::new(&rt.operation("softmax").unwrap(), [("rows", 8), ("cols", 1000)]).unwrap();
    let (softmax, on_gpu) =
        (rt.seeded_job(&softmax, 0).unwrap(), rt.tensor([3], &[1.0f32; 3]).unwrap());
    on_gpu.pin_to("gpu0").unwrap();
    let x = rt.zeros::<f32>([1]).unwrap();
    rt.job("touch").arg("x", &x).arg("what", 0).submit().unwrap();

    let dashboard: Value =
        serde_json::from_str(include_str!("../../grafana/kernelyard.json")).unwrap();
    let list = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let variables = list(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        Some(
            variable["query"]
                .as_str()?
                .strip_prefix("label_values(")?
                .rsplit_once(',')?
                .0
                .to_owned(),
        )
    });
    let values = [
        ("$__rate_interval", "1m"),
        ("$__range", "5m"),
        ("$instance", ".*"),
        ("$device", ".*"),
        ("$operation", ".*"),
    ];
    let queries =
        targets.map(|target| target["expr"].as_str().unwrap().to_owned()).chain(variables);
    let mut empty =
        Vec::from_iter(queries.map(|query| {
            values.iter().fold(query, |query, (name, value)| query.replace(name, value))
        }));
    assert!(empty.len() > 30);
    let (started, mut jobs) = (Instant::now(), 0.0);
    while !empty.is_empty() {
        (0..500).for_each(|_| drop(softmax.job().submit().unwrap().wait().unwrap()));
        jobs += 500.0;
        relu(&rt, &on_gpu);
        on_gpu.read::<f32>().unwrap();
        empty.retain(|query| !prometheus.query(query).iter().any(|value| value.is_finite()));
        assert!(started.elapsed() < Duration::from_secs(180), "no data for {empty:#?}");
    }

    let named = format!("kernelyard_selections_total{{kernel={}}}", Value::from(AWKWARD));
    for (query, count) in
        [(r#"sum(kernelyard_jobs_total{operation="softmax"})"#, jobs), (&named, 1.0)]
    {
        until(&|| format!("{query} is not {count}"), || prometheus.query(query) == [count]);
    }

    let text = scrape(address);
    for row in include_str!("../../docs/metrics.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| `kernelyard_"))
    {
        let cells = Vec::from_iter(row.split('|').map(|cell| cell.trim().replace('`', "")));
        let name = format!("{}{}{{", cells[0], if cells[1] == "histogram" { "_count" } else { "" });
        let labels = series(&text)
            .find_map(|(key, _)| key.strip_prefix(&name))
            .unwrap_or_else(|| panic!("there is no {name}"));
        let keys =
            Vec::from_iter(labels.split("\",").filter_map(|label| Some(label.split_once('=')?.0)));
        assert_eq!(
            keys.join(", "),
            format!("{}, runtime", cells[2]).trim_start_matches(", "),
            "{name}"
        );
    }
    std::fs::write(folder.path().join("metrics"), text).unwrap();
    let mut lint = Command::new("promtool");
    let lint = lint
        .args(["check", "metrics"])
        .stdin(std::fs::File::open(folder.path().join("metrics")).unwrap());
    assert!(lint.status().unwrap().success());
}

#[test]
fn each_alert_fires_and_clears() {
    for arguments in [
        ["check", "config", "config/prometheus.yml"],
        ["test", "rules", "tests/prometheus/alerts.yml"],
    ] {
        assert!(Command::new("promtool").args(arguments).status().unwrap().success());
    }
}

#[test]
fn counters_agree_exactly_with_a_known_workload() {
    let ((rt, address), release) = (start(frozen(&["cpu", "gpu"])), Arc::new(OnceLock::new()));
    let gate = release.clone();
    let act = move |what| {
        if what == 0.0 { wait(&gate) } else { Err(Error::new(ErrorKind::Kernel, "as asked")) }
    };
    rt.register(touch("k", act)).unwrap();
    let x = rt.zeros::<f32>([1]).unwrap();
    let submit = |what: f32| rt.job("touch").arg("x", &x).arg("what", what).submit().unwrap();
    let held = Vec::from_iter((0..1000).map(|_| submit(0.0)));
    assert!(held[990..].iter().all(kernelyard::Job::cancel));
    assert_eq!(total(&scrape(address), "calls_in_flight", &[]), 1000.0);
    release.set(()).unwrap();
    (0..7).for_each(|_| assert!(submit(1.0).wait().is_err()));

    let y = rt.tensor([100], &[1.0f32; 100]).unwrap();
    y.pin_to("gpu0").unwrap();
    (0..50).for_each(|_| drop(relu(&rt, &y)));
    relu(&rt, &y).wait().unwrap();
    y.rows(..10).unwrap().read::<f32>().unwrap();
    y.read::<f32>().unwrap();

    let text = scrape(address);
    let expected: [(&str, &[&str], f64); 13] = [
        ("jobs_total", &["touch", "done"], 990.0),
        ("jobs_total", &["touch", "cancelled"], 10.0),
        ("jobs_total", &["touch", "failed"], 7.0),
        ("jobs_total", &["relu", "gpu0"], 51.0),
        ("selections_total", &[], 990.0 + 51.0),
        ("transfers_total", &["upload"], 1.0),
        ("transferred_bytes_total", &["upload"], 400.0),
        ("transfers_total", &["download"], 2.0),
        ("transferred_bytes_total", &["download"], 440.0),
        ("compiles_total", &["done"], 1.0),
        ("kernel_cache_hits_total", &[], 50.0),
        ("device_memory_bytes", &[], rt.memory_use("gpu0").unwrap().bytes as f64),
        ("queue_depth", &[], 0.0),
    ];
    expected.into_iter().for_each(|(name, labels, count)| {
        assert_eq!(total(&text, name, labels), count, "{name} {labels:?}")
    });
}

#[test]
fn the_counters_of_learning_agree_with_the_statistics() {
    let (rt, address) = start(frozen(&["cpu"]).mode(Mode::Learn));
    // The reference is thousands of times slower, so that no noise can hide the switch.
    let toml = "[operation]\nname = 'ones'
        args = [{ name = 'x', access = 'write', type = 'f32', shape = ['n'] }]
        [[kernel]]\nname = 'slow'\nfunction = 'slow'\nreference = true
        [[kernel]]\nname = 'fast'\nfunction = 'fast'";
    let filling = |rounds: u32| {
        move |call: &mut CpuCall<'_>| {
            let x = call.output::<f32>("x")?;
            (0..rounds).for_each(|_| std::hint::black_box(&mut *x).fill(1.0));
            Ok(())
        }
    };
    let file = KernelFile::from_text("ones.toml", toml);
    rt.register(file.function("slow", "1", filling(1 << 20)).function("fast", "1", filling(1)))
        .unwrap();
    let ones = Problem::new(&rt.operation("ones").unwrap(), [("n", 8)]).unwrap();
    rt.tune(&ones, |_| true).unwrap();
    until(&|| scrape(address), || {
        let (statistics, text) = (rt.statistics().unwrap(), scrape(address));
        let [trials, audits, switches] = ["trials_total", "audits_total", "switches_total"]
            .map(|name| total(&text, name, &[]) as u64);
        switches > 0
            && [trials + audits, audits, switches]
                == [statistics.trials, statistics.audits, statistics.switches]
    });
}

#[test]
fn a_stream_of_new_shapes_adds_no_series() {
    let (rt, address) = start(frozen(&["cpu"]));
    let keys_after = |lengths: std::ops::Range<usize>| {
        lengths
            .flat_map(|n| [n; 3])
            .for_each(|n| drop(relu(&rt, &rt.zeros::<f32>([n]).unwrap()).wait().unwrap()));
        // Which reasons come up depends on timing, but there are only ten.
        BTreeSet::from_iter(
            series(&scrape(address))
                .filter_map(|(key, _)| Some(key.split(",reason=").next()?.to_owned())),
        )
    };
    assert_eq!(keys_after(1..10), keys_after(10..2000));
}

#[test]
fn scrapers_that_are_stuck_hold_up_no_job_and_are_cut_off() {
    let (rt, address) = start(frozen(&["cpu"]));
    let stuck = Vec::from_iter((0..70).map(|_| TcpStream::connect(address).unwrap()));
    stuck.iter().for_each(|mut stream| write!(stream, "GET /metr").unwrap());
    let x = rt.zeros::<f32>([4]).unwrap();
    (0..100).for_each(|_| drop(relu(&rt, &x).wait().unwrap()));
    assert_eq!(total(&scrape(address), "jobs_total", &[]), 100.0);
}

#[test]
fn health_follows_a_device_that_is_lost_and_comes_back() {
    let ((rt, address), release) =
        (start(frozen(&["cpu"]).watchdog(Duration::from_secs(1))), Arc::new(OnceLock::new()));
    assert_eq!(get(address, "/healthz").unwrap(), (200, "cpu is up\n".into()));
    assert_eq!(get(address, "/other").unwrap().0, 404);
    let gate = release.clone();
    rt.register(touch("k", move |_| wait(&gate))).unwrap();
    let (x, mut losses) = (rt.zeros::<f32>([1]).unwrap(), 0.0);
    until(&|| "it is never seen to be down".into(), || {
        assert!(rt.job("touch").arg("x", &x).arg("what", 0).submit().unwrap().wait().is_err());
        losses += 1.0;
        let (status, body) = get(address, "/healthz").unwrap();
        status == 503 && body.starts_with("cpu is lost")
    });
    release.set(()).unwrap();
    until(&|| scrape(address), || total(&scrape(address), "device_up", &[]) == 1.0);
    assert_eq!(total(&scrape(address), "device_losses_total", &[]), losses);
}

/// No other test here has a runtime without an endpoint.
#[test]
fn a_hosts_recorder_gets_two_runtimes_apart() {
    let recorder =
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let runtimes = [3, 5].map(|jobs| {
        let rt = frozen(&["cpu"]).admission_limit(10 * jobs).build().unwrap();
        (0..jobs).for_each(|_| drop(relu(&rt, &rt.zeros::<f32>([4]).unwrap())));
        rt
    });
    runtimes.iter().for_each(|rt| rt.shutdown().unwrap());
    let text = recorder.render();
    let limits = series(&text)
        .filter_map(|(key, limit)| Some((key.strip_prefix("admission_limit{")?, limit)));
    let counts = limits.map(|(runtime, limit)| {
        [limit, total(&text, "jobs_total", &[runtime])].map(|count| count as u32)
    });
    assert_eq!(BTreeSet::from_iter(counts), [[30, 3], [50, 5]].into());
}

#[test]
fn a_port_in_use_is_an_error_and_shutdown_frees_the_port() {
    let (first, address) = start(frozen(&["cpu"]));
    let again = || frozen(&["cpu"]).metrics(address.port().to_string()).build();
    let error = again().unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("cannot serve metrics on `{}`", address.port()))
            && error.contains("in use"),
        "{error}"
    );
    first.shutdown().unwrap();
    let _second = again().unwrap();
    assert!(get(address, "/metrics").is_some());
}
