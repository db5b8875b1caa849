//! A real Prometheus server scrapes a live runtime, on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use kernelyard::Runtime;
use serde_json::Value;

struct Prometheus {
    process: Child,
    address: SocketAddr,
    _folder: tempfile::TempDir,
}

impl Prometheus {
    /// Starts a server with the shipped config, pointed at `target` and scraping every second.
    fn start(target: SocketAddr) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        let config =
            include_str!("../config/prometheus.yml").replace("127.0.0.1:9464", &target.to_string());
        std::fs::write(folder.path().join("prometheus.yml"), config.replace("5s", "1s")).unwrap();
        let process = Command::new("prometheus")
            .args([
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                &format!("--web.listen-address={address}"),
            ])
            .current_dir(folder.path())
            .stderr(Stdio::null())
            .spawn()
            .expect("scripts/test installs prometheus");
        Self { process, address, _folder: folder }
    }

    /// The values of an instant query; none while the server is starting.
    fn query(&self, expression: &str) -> Vec<f64> {
        let escaped = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
        let body = get(self.address, &format!("/api/v1/query?query={escaped}")).unwrap_or_default();
        let answer: Value = serde_json::from_str(&body).unwrap_or_default();
        assert_ne!(answer["errorType"], "bad_data", "{expression}: {answer}");
        let series = answer["data"]["result"].as_array().into_iter().flatten();
        series.map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn get(address: SocketAddr, path: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    Some(response.split_once("\r\n\r\n")?.1.into())
}

fn start(address: SocketAddr) -> kernelyard::Result<Runtime> {
    Runtime::builder()
        .devices(["cpu"])
        .without_profile()
        .metrics(address.port().to_string())
        .build()
}

#[test]
fn prometheus_scrapes_exact_counts_and_every_dashboard_query_has_data() {
    let address = free_address();
    let (rt, prometheus) = (start(address).unwrap(), Prometheus::start(address));
    let values = Vec::from_iter((0..8000).map(|i| (i % 13) as f32 - 5.0));
    let (x, out) = (rt.tensor([8, 1000], &values).unwrap(), rt.zeros::<f32>([8, 1000]).unwrap());
    let softmax = rt.job("softmax").arg("x", &x).arg("out", &out);

    let dashboard: Value =
        serde_json::from_str(include_str!("../grafana/kernelyard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut empty = Vec::from_iter(
        targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")),
    );
    assert!(empty.len() >= 6);

    let (started, mut jobs) = (Instant::now(), 0.0);
    let in_time = || started.elapsed() < Duration::from_secs(120);
    while !empty.is_empty() {
        (0..1000).for_each(|_| drop(softmax.submit().unwrap().wait().unwrap()));
        jobs += 1000.0;
        empty.retain(|expression| {
            !prometheus.query(expression).iter().any(|value| value.is_finite())
        });
        assert!(in_time(), "no data for {empty:?}");
    }

    let counts = [
        r#"kernelyard_jobs_total{operation="softmax", device="cpu", outcome="done"}"#,
        r#"sum(kernelyard_selections_total{operation="softmax", kernel=~"scalar|simd"})"#,
    ];
    while counts.iter().any(|count| prometheus.query(count) != [jobs]) {
        assert!(in_time(), "{:?} are not {jobs}", counts.map(|count| prometheus.query(count)));
        // The server scrapes on its own clock, and offers nothing to wait on.
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(prometheus.query("sum(kernelyard_kernel_duration_seconds_sum)")[0] > 0.0);
}

#[test]
fn a_port_in_use_is_an_error_and_shutdown_frees_the_port() {
    let address = free_address();
    let first = start(address).unwrap();
    let error = start(address).unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("cannot serve metrics on `{}`", address.port()))
            && error.contains("in use"),
        "{error}"
    );
    first.shutdown().unwrap();
    let _second = start(address).unwrap();
    assert!(get(address, "/metrics").is_some());
}
