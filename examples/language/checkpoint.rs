//! Weights in one safetensors file or several, read a tensor at a time.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use kernelyard::{DType, Runtime, Tensor, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::{Files, Result};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A tensor on the host, in f32, f16 or bf16.
pub struct Values {
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub bytes: Vec<u8>,
}

impl Values {
    pub fn floats(&self) -> Vec<f32> {
        let halves = self.bytes.as_chunks().0.iter();
        match self.dtype {
            DType::BF16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            DType::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            _ => bytemuck::pod_collect_to_vec(&self.bytes),
        }
    }

    /// As a tensor of f32 or bf16.
    pub fn upload(&self, rt: &Runtime, dtype: DType) -> Result<Tensor> {
        let shape = &self.shape;
        Ok(if dtype == self.dtype {
            rt.tensor_from_bytes(shape, dtype, &self.bytes)?
        } else if dtype == DType::BF16 {
            rt.tensor(shape, &Vec::from_iter(self.floats().into_iter().map(bf16::from_f32)))?
        } else {
            rt.tensor(shape, &self.floats())?
        })
    }
}

pub struct Checkpoint(HashMap<String, Entry>);

struct Entry {
    path: PathBuf,
    /// Where the file's header ends, which the tensor's offsets count from.
    start: u64,
    info: TensorInfo,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl Checkpoint {
    pub fn open(files: &Files) -> Result<Self> {
        let mut entries = HashMap::new();
        for path in shards(files)? {
            let (start, header) =
                header(&path).map_err(|error| format!("{}: {error}", path.display()))?;
            for (name, info) in header.tensors() {
                entries.insert(name, Entry { path: path.clone(), start, info: info.clone() });
            }
        }
        Ok(Self(entries))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Values> {
        let entry = self.0.get(name).ok_or_else(|| format!("the weights lack `{name}`"))?;
        let place = entry.path.display();
        Ok(entry.read(shape).map_err(|error| format!("{place}: `{name}`: {error}"))?)
    }
}

impl Entry {
    fn read(&self, shape: &[usize]) -> Result<Values> {
        let dtype = match self.info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(format!("it is {other:?}, and not F32, F16 or BF16").into()),
        };
        if self.info.shape != shape {
            let stored = &self.info.shape;
            return Err(format!("its shape is {stored:?}, but config.json gives {shape:?}").into());
        }
        let (from, to) = self.info.data_offsets;
        let (mut file, mut bytes) = (File::open(&self.path)?, vec![0; to - from]);
        file.seek(SeekFrom::Start(self.start + from as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(Values { shape: shape.into(), dtype, bytes })
    }
}

fn shards(files: &Files) -> Result<Vec<PathBuf>> {
    let missing = match files.path(WHOLE) {
        Ok(path) => return Ok(vec![path]),
        Err(error) => error,
    };
    let index: Index = files.json(INDEX).map_err(|error| format!("{missing}, and {error}"))?;
    let shard = |name: &String| {
        if name.contains(['/', '\\']) {
            return Err(format!("{INDEX}: `{name}` is not a file beside it").into());
        }
        files.path(name)
    };
    BTreeSet::from_iter(index.weight_map.values()).into_iter().map(shard).collect()
}

/// A file's header, and where it ends. Parsing checks each tensor's offsets against its shape.
fn header(path: &Path) -> Result<(u64, Metadata)> {
    const DAMAGED: &str = "it is cut short, or is not a safetensors file";

    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut length).map_err(|_| DAMAGED)?;
    let (length, size) = (u64::from_le_bytes(length), file.metadata()?.len());
    let start = length.saturating_add(8);
    if start > size {
        return Err(DAMAGED.into());
    }
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new(file.take(length)))?;
    if header.data_len() as u64 != size - start {
        return Err(DAMAGED.into());
    }
    Ok((start, header))
}
