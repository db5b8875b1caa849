//! What the host and its helper process send each other.
//!
//! The host sends [`Open`], and gets an [`Answer`]. Then for each run it sends a [`Run`], with a
//! frame for each binary and each tensor. It gets one answer when the run is about to start, one
//! when it has ended, and one when the guard bands have been checked. Then comes a frame for each
//! output. An answer with a [`Failure`] ends that exchange.

use std::io::{self, Read, Write};
use std::time::Duration;

use kernelyard_core::kernel::Backend;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::Call;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Open {
    pub backend: Backend,
    /// The device's number in its API.
    pub index: usize,
    pub model: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Run {
    /// The compiler's options for each pass.
    pub options: Vec<Vec<String>>,
    pub tensors: Vec<Tensor>,
    /// Each dispatch's pass, and its call on positions in `tensors`, with the bytes that it takes.
    pub dispatches: Vec<(usize, Call<(usize, usize)>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tensor {
    pub name: String,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Input,
    Output,
    Scratch,
}

/// The answer at the end of a run has the run's time.
pub(crate) type Answer = Result<Option<Duration>, Failure>;

#[derive(Serialize, Deserialize)]
pub(crate) enum Failure {
    /// The driver refused to load or launch the kernel.
    Refused(String),
    OutOfMemory(String),
    /// The device failed, so the helper is of no more use.
    Fatal(String),
    StrayWrite(String),
}

pub(crate) fn write_frame(stream: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(&(bytes.len() as u64).to_le_bytes())?;
    stream.write_all(bytes)
}

/// A kernel may have corrupted the sender, so no more memory is taken than has been filled.
pub(crate) fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let (mut len, mut bytes) = ([0; 8], Vec::new());
    stream.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    if stream.take(len).read_to_end(&mut bytes)? as u64 == len {
        Ok(bytes)
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

pub(crate) fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    write_frame(stream, &serde_json::to_vec(message)?)
}

pub(crate) fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_frame(stream)?)?)
}
