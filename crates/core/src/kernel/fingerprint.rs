//! Identities that are stable across processes and releases.
//!
//! An identity is a hash of some text, and profiles are keyed by it, so that text is part of the
//! profile's format. An [`Encode`] must never change what it writes for a kernel file that an
//! earlier release accepted. To add a key, encode it only for the files that use it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::dtype::{Field, Layout};
use super::expression::{Expression, Known, Scope};
use super::{DType, Value};

/// A hash of all that affects a kernel.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    pub fn and_bytes(self, bytes: &[u8]) -> Self {
        Self(XxHash64::oneshot(self.0, bytes))
    }

    pub fn and(self, part: impl Encode) -> Self {
        self.and_bytes(part.encode().as_bytes())
    }
}

/// The version of a built-in function: its own source, and the source of the other files that it
/// calls.
///
/// The first release hashed only a function's own source. To keep that release's profiles valid,
/// each other file is left out for as long as it computes what it did in that release.
pub fn source_version<'a>(own: &'a str, others: impl IntoIterator<Item = &'a str>) -> String {
    /// The hashes of elementwise's functions.wgsl, lanes.rs, long.rs, program.rs, run.rs and
    /// strided.wgsl. Update one after an edit that changes no result of any formula that was accepted
    /// before, and slows none.
    const FIRST_RELEASE: [u64; 6] = [
        0xd498_ee40_c866_ef60,
        0x0d51_0f49_47a9_94bd,
        0xfb0f_8f8b_7230_57ce,
        0x893d_7c5b_0b26_fa7c,
        0x9690_55cb_3ee4_c988,
        0xbd06_e53e_f2e2_5b34,
    ];

    let has_changed =
        |text: &&str| !FIRST_RELEASE.contains(&Fingerprint::default().and_bytes(text.as_bytes()).0);
    [own].into_iter().chain(others.into_iter().filter(has_changed)).collect()
}

/// The text that stands for something in an identity.
pub trait Encode {
    fn encode(&self) -> String;
}

/// Text that is encoded already.
pub(super) struct Encoded(pub String);

/// `Name { field: value, ... }`.
pub fn record(name: &str, fields: &[(&str, &dyn Encode)]) -> String {
    let fields = fields.iter().map(|(field, value)| format!("{field}: {}", value.encode()));
    format!("{name} {{ {} }}", joined(fields))
}

/// `Name(value, ...)`.
pub(super) fn tuple(name: &str, values: &[&dyn Encode]) -> Encoded {
    Encoded(format!("{name}({})", joined(values.iter().map(|value| value.encode()))))
}

/// `{"key": value, ...}`.
pub(super) fn map<'a>(entries: impl Iterator<Item = (&'a str, impl Encode)>) -> Encoded {
    let entries = entries.map(|(key, value)| format!("{}: {}", key.encode(), value.encode()));
    Encoded(format!("{{{}}}", joined(entries)))
}

pub(super) fn word(text: &str) -> Encoded {
    Encoded(text.into())
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    Vec::from_iter(parts).join(", ")
}

macro_rules! encodings {
    ($($(for<$generic:ident>)? [$type:ty] |$own:ident| $text:expr;)*) => {$(
        impl$(<$generic: Encode>)? Encode for $type {
            fn encode(&self) -> String {
                let $own = self;
                $text
            }
        }
    )*};
}

encodings! {
    [Encoded] |text| text.0.clone();
    [bool] |flag| flag.to_string();
    [u32] |number| number.to_string();
    [usize] |number| number.to_string();
    // Floats and strings are written as Rust literals.
    [f64] |number| format!("{number:?}");
    [&str] |text| format!("{text:?}");
    [String] |text| text.as_str().encode();
    [Arc<str>] |text| (&**text).encode();
    for<T> [&T] |value| T::encode(value);
    for<T> [Vec<T>] |values| format!("[{}]", joined(values.iter().map(T::encode)));
    for<T> [Option<T>] |value| value.as_ref().map_or("None".into(), |value| tuple("Some", &[value]).0);
    [Fingerprint] |fingerprint| format!("Fingerprint({})", fingerprint.0);
    // The text alone, so that moving an expression to another line changes nothing.
    [Expression] |expression| expression.text.encode();
    [Layout] |layout| record("Layout", &[("dtype", &layout.dtype), ("fields", &layout.fields)]);
    [Field] |field| record(
        "Field",
        &[("path", &field.path), ("offset", &field.offset), ("dtype", &field.dtype)],
    );
    [DType] |dtype| match dtype {
        DType::Struct(bytes) => format!("Struct({bytes})"),
        DType::Bool => "Bool".into(),
        DType::BF16 => "BF16".into(),
        DType::I64 => "I64".into(),
        DType::F16 | DType::F32 | DType::F64 | DType::I8 | DType::U8 | DType::I32 | DType::U32 => {
            dtype.to_string().to_uppercase()
        }
    };
    [Value] |value| match value {
        Value::Bool(flag) => format!("Bool({flag})"),
        Value::Int(number) => format!("Int({number})"),
        Value::Float(number) => tuple("Float", &[number]).0,
        Value::Text(text) => tuple("Text", &[text]).0,
        Value::Type(dtype) => tuple("Type", &[dtype]).0,
    };
    [Known] |known| String::from(match known {
        Known::Early => "Early",
        Known::PerJob => "PerJob",
        Known::PerDispatch => "PerDispatch",
    });
    [Scope] |scope| tuple("Scope", &[&map(scope.visible())]).0;
}
