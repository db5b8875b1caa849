//! A real Prometheus server on loopback, and plain HTTP.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

pub struct Prometheus {
    process: Child,
    address: SocketAddr,
    _folder: tempfile::TempDir,
}

impl Prometheus {
    /// Starts a server with the shipped config, pointed at `target` and scraping every second.
    pub fn start(target: SocketAddr) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        let config = include_str!("../../config/prometheus.yml")
            .replace("127.0.0.1:9464", &target.to_string());
        std::fs::write(folder.path().join("prometheus.yml"), config.replace("5s", "1s")).unwrap();
        std::fs::write(folder.path().join("alerts.yml"), include_str!("../../config/alerts.yml"))
            .unwrap();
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
    pub fn query(&self, expression: &str) -> Vec<f64> {
        let escaped = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
        let (_, body) =
            get(self.address, &format!("/api/v1/query?query={escaped}")).unwrap_or_default();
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

pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// The status and the body.
pub fn get(address: SocketAddr, path: &str) -> Option<(u16, String)> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}
