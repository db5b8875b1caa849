//! The `/metrics` and `/healthz` routes.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::task::JoinSet;

use super::metrics::Health;
use super::sink::SharedRecorder;
use crate::error::{Error, Result};

/// Buckets are at these multiples of each power of ten, from a microsecond to 50 s.
const BUCKET_STEPS: [f64; 3] = [1.0, 2.0, 5.0];

/// These limits stop stuck scrapers from using up the host's file descriptors.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// Histograms buffer every sample until a scrape or an upkeep, so upkeep bounds their memory.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Endpoint {
    listener: TcpListener,
    recorder: Arc<PrometheusRecorder>,
}

impl Endpoint {
    pub fn bind(address: &str) -> Result<Self> {
        let fail = |cause: &dyn std::fmt::Display| {
            Error::config(format!("cannot serve metrics on `{address}`: {cause}"))
        };
        let socket =
            parse(address).ok_or_else(|| fail(&"give a port such as 9464, or HOST:PORT"))?;
        let listener =
            TcpListener::bind(socket).map_err(|error| fail(&error).with_source(error))?;
        listener.set_nonblocking(true).map_err(|error| fail(&error).with_source(error))?;
        let buckets =
            (0..8).flat_map(|power| BUCKET_STEPS.map(|step| step * 10f64.powi(power) / 1e6));
        let builder = PrometheusBuilder::new()
            .set_buckets(&Vec::from_iter(buckets))
            .map_err(|error| fail(&error).with_source(error))?;
        Ok(Self { listener, recorder: Arc::new(builder.build_recorder()) })
    }

    pub fn recorder(&self) -> SharedRecorder {
        self.recorder.clone()
    }

    /// Serves requests until the future is dropped. Each scrape first calls `update_metrics`.
    pub async fn serve(self, update_metrics: impl Fn() -> Health + Clone + Send + Sync + 'static) {
        let listener = match tokio::net::TcpListener::from_std(self.listener) {
            Ok(listener) => listener,
            Err(error) => return tracing::error!("cannot serve metrics: {error}"),
        };
        let (mut connections, mut upkeep) =
            (JoinSet::new(), tokio::time::interval(UPKEEP_INTERVAL));
        loop {
            tokio::select! {
                _ = upkeep.tick() => self.recorder.handle().run_upkeep(),
                Some(_) = connections.join_next() => {}
                // After an error, such as having no file descriptors, the next tick tries again.
                Ok((stream, _)) = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                    let (recorder, update_metrics) = (self.recorder.clone(), update_metrics.clone());
                    let service = hyper::service::service_fn(move |request| {
                        std::future::ready(Ok::<_, Infallible>(respond(&request, &recorder, &update_metrics)))
                    });
                    let mut http = http1::Builder::new();
                    let connection = http.keep_alive(false).serve_connection(TokioIo::new(stream), service);
                    connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
                }
            }
        }
    }
}

fn respond<B>(
    request: &Request<B>,
    recorder: &PrometheusRecorder,
    update_metrics: &impl Fn() -> Health,
) -> Response<String> {
    let (status, body) = match request.uri().path() {
        "/metrics" => {
            update_metrics();
            (StatusCode::OK, recorder.handle().render())
        }
        "/healthz" => {
            let Health { can_serve, report } = update_metrics();
            (if can_serve { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, report)
        }
        _ => (StatusCode::NOT_FOUND, "The routes are /metrics and /healthz.\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let text = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, text);
    response
}

/// A port alone means loopback. Port 0 is refused, since nobody could learn what it became.
fn parse(address: &str) -> Option<SocketAddr> {
    let socket = match address.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => address.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6),
    };
    socket.filter(|socket: &SocketAddr| socket.port() != 0)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_port_alone_is_on_loopback() {
        for address in ["9464", ":9464", "127.0.0.1:9464"] {
            assert_eq!(parse(address).unwrap().to_string(), "127.0.0.1:9464");
        }
        assert_eq!([parse("0"), parse("70000"), parse("")], [None; 3]);
    }
}
