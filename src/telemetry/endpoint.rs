//! The `/metrics` endpoint.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use metrics_exporter_prometheus::PrometheusBuilder;

use super::SharedRecorder;
use crate::error::{Error, Result};

/// Kernel times run from microseconds to seconds.
const BUCKET_SECONDS: [f64; 14] =
    [3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// Listens on the current tokio runtime until that ends, and returns the recorder that it serves.
pub(crate) fn serve(address: &str) -> Result<SharedRecorder> {
    let fail = |cause: &dyn std::fmt::Display| {
        Error::config(format!("cannot serve metrics on `{address}`: {cause}"))
    };
    let socket = parse(address).ok_or_else(|| fail(&"give a port such as 9464, or HOST:PORT"))?;
    let builder = PrometheusBuilder::new().with_http_listener(socket).set_buckets(&BUCKET_SECONDS);
    let (recorder, listener) =
        builder.and_then(PrometheusBuilder::build).map_err(|error| fail(&error))?;
    tokio::spawn(listener);
    Ok(Arc::new(recorder))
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
