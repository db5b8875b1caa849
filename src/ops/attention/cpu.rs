//! `attention` and `causal_attention` on the CPU.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernelyard_simd::{Blocking, Floats, Matrix, Method, Scratch, multiply};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::exponentials::{exponentiate, peak};
use crate::ops::numbers::{dot, dtype, fill_floats};

/// The operations require no more of a head.
const MAX_DIM: usize = 256;

/// Values summed in f32 before the sums move to f64, which keeps a long cache accurate.
const SUM_BLOCK: usize = 1024;

/// With fewer queries, packing the keys for a matrix product costs more than it saves.
const MIN_BLOCKED_QUERIES: usize = 8;

/// With more keys, a block's scores take too much memory, and its sums in f32 lose precision.
const MAX_BLOCKED_KEYS: usize = 1 << 17;

pub(super) fn attend(call: &mut CpuCall<'_>) -> Result<()> {
    let has_mask = call.integer::<u8>("has_mask")? == 1;
    let mask = if has_mask { Some(Rows::new(call, "mask", "mask")?) } else { None };
    run(call, ["k", "v"], mask, call.float("scale")? as f32)
}

pub(super) fn attend_to_cache(call: &mut CpuCall<'_>) -> Result<()> {
    run(call, ["kv", "kv"], None, call.float("dim")?.sqrt().recip() as f32)
}

/// `k` and `v` name the arguments that hold the keys and the values.
fn run(
    call: &mut CpuCall<'_>,
    [k, v]: [&str; 2],
    mask: Option<Rows<'_>>,
    scale: f32,
) -> Result<()> {
    let size = |name| call.integer::<usize>(name);
    let job = Attention {
        q: Rows::new(call, "q", "q")?,
        k: Rows::new(call, k, "k")?,
        v: Rows::new(call, v, "v")?,
        mask,
        group: size("heads")? / size("kv_heads")?,
        keys: size("KEYS")?,
        dim: size("dim")?,
        past: if size("CAUSAL")? == 1 { Some(size("past")?) } else { None },
        scale,
    };
    let (batch, heads, queries) = (size("BATCH")?, size("heads")?, size("QUERIES")?);
    let (task, block, dim) = (size("HEADS")?, size("BLOCK")?, job.dim);
    let out_axes = [(size("out_stride_2")?, heads), (size("out_stride_1")?, queries)];
    fill_floats(call, "out", |out| {
        if job.keys == 0 {
            return out.fill(0.0);
        }
        let rows = out.par_chunks_mut(dim).enumerate().map(|(index, out)| {
            let [head, query] = out_axes.map(|(stride, count)| index * dim / stride % count);
            (Head { item: index / (heads * queries), head }, query, out)
        });
        if queries < MIN_BLOCKED_QUERIES || job.end(queries - 1) > MAX_BLOCKED_KEYS {
            return rows.with_min_len(task).for_each(|(head, query, out)| {
                Arch::new().dispatch(Task { job: &job, head, queries: query..query + 1, out });
            });
        }
        let blocks = queries.div_ceil(block);
        let attend_block = |index: usize| {
            let head = Head { item: index / blocks / heads, head: index / blocks % heads };
            let first = index % blocks * block;
            let queries = first..queries.min(first + block);
            let mut out = vec![0.0; queries.len() * dim];
            Arch::new().dispatch(Task { job: &job, head, queries, out: &mut out });
            out
        };
        let results: Vec<_> =
            (0..batch * heads * blocks).into_par_iter().map(attend_block).collect();
        rows.with_min_len(block).for_each(|(Head { item, head }, query, out)| {
            let result = &results[(item * heads + head) * blocks + query / block];
            out.copy_from_slice(&result[query % block * dim..][..dim]);
        });
    })
}

/// A head of the queries, in one item of the batch.
#[derive(Clone, Copy)]
struct Head {
    item: usize,
    head: usize,
}

enum Elements<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
    /// A mask, which is read as what it adds to a score.
    Bool(&'a [bool]),
}

/// A tensor, with where its rows are. Only the rows that are used are ever widened to f32.
struct Rows<'a> {
    elements: Elements<'a>,
    offset: usize,
    item: usize,
    head: usize,
    row: usize,
}

impl<'a> Rows<'a> {
    /// The names of its offset and its strides begin with `layout`.
    fn new(call: &CpuCall<'a>, name: &str, layout: &str) -> Result<Self> {
        let elements = match dtype(call, name)? {
            DType::F16 => Elements::F16(call.input(name)?),
            DType::BF16 => Elements::BF16(call.input(name)?),
            DType::Bool => Elements::Bool(call.input(name)?),
            _ => Elements::F32(call.input(name)?),
        };
        let [offset, item, head, row] = ["offset", "stride_3", "stride_2", "stride_1"]
            .map(|suffix| call.integer(&format!("{layout}_{suffix}")));
        Ok(Self { elements, offset: offset?, item: item?, head: head?, row: row? })
    }

    fn start(&self, Head { item, head }: Head, row: usize) -> usize {
        self.offset + item * self.item + head * self.head + row * self.row
    }

    /// The first `len` elements of a row. Unless they are f32, they are written to `buffer`.
    #[inline(always)]
    fn read<'b>(
        &'b self,
        head: Head,
        row: usize,
        len: usize,
        buffer: &'b mut Vec<f32>,
    ) -> &'b [f32] {
        let start = self.start(head, row);
        match self.elements {
            Elements::F32(all) => return &all[start..][..len],
            Elements::F16(all) => {
                buffer.resize(len, 0.0);
                all[start..][..len].convert_to_f32_slice(buffer);
            }
            Elements::BF16(all) => {
                // `to_f32` also tests for NaN, and this is a shift alone.
                let widen = |number: &bf16| f32::from_bits(u32::from(number.to_bits()) << 16);
                buffer.clear();
                buffer.extend(all[start..][..len].iter().map(widen));
            }
            Elements::Bool(all) => {
                let bias = |&is_seen: &bool| if is_seen { 0.0 } else { f32::NEG_INFINITY };
                buffer.clear();
                buffer.extend(all[start..][..len].iter().map(bias));
            }
        }
        buffer
    }

    fn matrix(&self, head: Head, rows: Range<usize>, cols: usize) -> Matrix<'a> {
        let values = match self.elements {
            Elements::F32(all) => Floats::F32(all),
            Elements::F16(all) => Floats::F16(all),
            Elements::BF16(all) => Floats::BF16(all),
            Elements::Bool(_) => unreachable!("a mask is never multiplied"),
        };
        Matrix::strided(values, self.start(head, rows.start), [rows.len(), cols], self.row)
    }
}

struct Attention<'a> {
    q: Rows<'a>,
    k: Rows<'a>,
    v: Rows<'a>,
    mask: Option<Rows<'a>>,
    /// The heads that share their keys and values.
    group: usize,
    keys: usize,
    dim: usize,
    /// If it is causal, the last key that the first query sees.
    past: Option<usize>,
    scale: f32,
}

impl Attention<'_> {
    /// A query sees no key from this one on.
    fn end(&self, query: usize) -> usize {
        self.past.map_or(self.keys, |past| self.keys.min(past + query + 1))
    }

    fn kv_head(&self, head: Head) -> Head {
        Head { head: head.head / self.group, ..head }
    }

    /// What the mask adds to each of a query's scores. It is empty if there is no mask.
    #[inline(always)]
    fn biases<'b>(&'b self, head: Head, query: usize, buffer: &'b mut Vec<f32>) -> &'b [f32] {
        match &self.mask {
            Some(mask) => mask.read(head, query, self.end(query), buffer),
            None => &[],
        }
    }

    /// Turns a query's products with the keys into weights. Returns false if they are all 0.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, products: &mut [f32], biases: &[f32]) -> bool {
        for score in &mut *products {
            *score *= self.scale;
        }
        for (score, &bias) in products.iter_mut().zip(biases) {
            *score = if bias == f32::NEG_INFINITY { bias } else { *score + bias };
        }
        let total = exponentiate(simd, products, peak(simd, products));
        if total == 0.0 {
            return false;
        }
        let share = total.recip() as f32;
        for weight in products {
            *weight *= share;
        }
        true
    }

    #[inline(always)]
    fn attend_one<S: Simd>(&self, simd: S, head: Head, query: usize, out: &mut [f32]) {
        let (mut wide_q, mut wide, mut wide_mask) = Default::default();
        let q = self.q.read(head, query, self.dim, &mut wide_q);
        let (kv_head, mut weights) = (self.kv_head(head), vec![0.0; self.end(query)]);
        for (key, product) in weights.iter_mut().enumerate() {
            *product = dot(simd, q, self.k.read(kv_head, key, self.dim, &mut wide));
        }
        let biases = self.biases(head, query, &mut wide_mask);
        if !self.weigh(simd, &mut weights, biases) {
            return out.fill(0.0);
        }

        let mut sums = [0.0; MAX_DIM];
        for (block, weights) in weights.chunks(SUM_BLOCK).enumerate() {
            out.fill(0.0);
            for (key, weight) in (block * SUM_BLOCK..).zip(weights) {
                if biases.get(key) != Some(&f32::NEG_INFINITY) {
                    for (out, value) in
                        out.iter_mut().zip(self.v.read(kv_head, key, self.dim, &mut wide))
                    {
                        *out += weight * value;
                    }
                }
            }
            for (sum, out) in sums.iter_mut().zip(&mut *out) {
                *sum += f64::from(*out);
                *out = *sum as f32;
            }
        }
    }

    /// As two matrix products. A hidden value that is not finite spoils the result.
    #[inline(always)]
    fn attend_many<S: Simd>(&self, simd: S, head: Head, queries: Range<usize>, out: &mut [f32]) {
        let (kv_head, end) = (self.kv_head(head), self.end(queries.end - 1));
        let (method, mut wide_mask) = (Method::Blocked(Blocking::default()), Vec::new());
        let mut scratch = Scratch::default();
        let weights = scratch.floats(queries.len() * end);
        let q = self.q.matrix(head, queries.clone(), self.dim);
        let k = self.k.matrix(kv_head, 0..end, self.dim);
        multiply(q, k.transposed(), weights, method, &|_, _| {});
        for (query, products) in queries.clone().zip(weights.chunks_mut(end)) {
            let (seen, unseen) = products.split_at_mut(self.end(query));
            self.weigh(simd, seen, self.biases(head, query, &mut wide_mask));
            unseen.fill(0.0);
        }
        let v = self.v.matrix(kv_head, 0..end, self.dim);
        multiply(Matrix::new(weights, [queries.len(), end]), v, out, method, &|_, _| {});
    }
}

struct Task<'a> {
    job: &'a Attention<'a>,
    head: Head,
    queries: Range<usize>,
    out: &'a mut [f32],
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { job, head, queries, out } = self;
        let is_block = queries.len() > 1;
        if is_block {
            job.attend_many(simd, head, queries.clone(), out);
        }
        for (query, out) in queries.zip(out.chunks_mut(job.dim)) {
            if !is_block || out.iter().any(|number| !number.is_finite()) {
                job.attend_one(simd, head, query, out);
            }
        }
    }
}
