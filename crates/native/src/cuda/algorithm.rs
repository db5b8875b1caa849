//! The name of a library's algorithm. It spells out the configuration, as in `id:66,tile:23`.

use kernelyard_core::error::{Error, Result};

pub(super) fn spell(settings: impl Iterator<Item = (impl AsRef<str>, i64)>) -> String {
    Vec::from_iter(settings.map(|(key, value)| format!("{}:{value}", key.as_ref()))).join(",")
}

pub(super) fn read(name: &str) -> Result<Vec<(&str, i64)>> {
    let setting = |text| str::split_once(text, ':').and_then(|(a, b)| Some((a, b.parse().ok()?)));
    name.split(',').map(setting).collect::<Option<_>>().ok_or_else(|| unknown(name))
}

pub(super) fn unknown(name: &str) -> Error {
    Error::call(format!("`{name}` is no algorithm; `explain` lists those that have been tried"))
}
