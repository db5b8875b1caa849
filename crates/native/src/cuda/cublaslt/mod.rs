//! cuBLASLt, NVIDIA's library of matrix products.

mod configuration;
mod functions;
mod product;
#[cfg(test)]
mod tests;

use std::ffi::{c_int, c_void};
use std::ptr::from_ref;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::library::{DEFAULT_ALGORITHM, PreparedCall, Request};

use super::Cuda;
use super::driver::Address;
use super::vendor::{self, Arguments, Site, Vendor};
use crate::library::{self, Handle, Library};
use configuration::Configuration;
use functions::*;
use product::{Matrix, Product};

/// What NVIDIA recommends for Hopper, which needs the most. A job gets only what its algorithm uses.
const MAX_WORKSPACE_BYTES: usize = 32 << 20;

/// The algorithms that a search is offered. Later ones seldom win.
const MAX_ALGORITHMS: usize = 16;

/// Stands in for a bias while an algorithm is chosen, when only its alignment is looked at.
const ANY_BIAS: Address = 256;

pub(super) struct CublasLt {
    functions: Functions,
    /// Any number of threads may use it at once.
    handle: Handle,
    version: String,
    context: Cuda,
}

/// The first copy for one of these major versions of CUDA that is accepted.
pub(super) fn find<T>(
    majors: impl Iterator<Item = u32>,
    site: &Site,
    accept: impl Fn(Library) -> Option<T>,
) -> Option<T> {
    let names = Vec::from_iter(majors.map(|major| {
        if cfg!(windows) {
            format!("cublasLt64_{major}.dll")
        } else {
            format!("libcublasLt.so.{major}")
        }
    }));
    library::copies(&names, "cublas", &site.roots).find_map(|(library, _)| accept(library))
}

impl Vendor for CublasLt {
    const NAME: &str = "cuBLASLt";
    const PACKAGES: [&str; 2] = ["nvidia-cublas-cu12", "nvidia-cublas"];

    fn open(site: &Site) -> Result<Option<Self>> {
        let majors = (12..=site.newest_cuda).rev();
        let Some(functions) = find(majors, site, |it| Functions::load(it).ok()) else {
            return Ok(None);
        };
        let (context, mut handle) = (site.context()?, Handle::NULL);
        // SAFETY: the context is current.
        let number = context.enter(|| unsafe {
            functions.check("starting it", functions.cublasLtCreate(&mut handle))?;
            Ok(functions.cublasLtGetVersion())
        })?;
        let version = format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100);
        Ok(Some(Self { functions, handle, version, context }))
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn algorithms(self: &Arc<Self>, request: &Request<'_>) -> Result<Vec<String>> {
        let call = Call::new(self, request)?;
        let suggestions = self.context.enter(|| call.suggestions(MAX_ALGORITHMS))?;
        suggestions.iter().map(|it| Ok(self.configuration(&it.algorithm)?.to_string())).collect()
    }

    fn prepare(self: &Arc<Self>, request: &Request<'_>, algorithm: &str) -> Result<PreparedCall> {
        let call = Arc::new(Call::new(self, request)?);
        let chosen = self.context.enter(|| {
            if algorithm != DEFAULT_ALGORITHM {
                return call.configured(algorithm.parse()?);
            }
            call.suggestions(1)?.pop().ok_or_else(|| Error::call("it has no algorithm for this"))
        })?;
        call.check_precision(&chosen.algorithm)?;
        Ok(vendor::prepared(chosen.workspace_bytes, move |arguments| call.bind(chosen, arguments)))
    }
}

impl CublasLt {
    fn configuration(&self, algorithm: &Algorithm) -> Result<Configuration> {
        Configuration::read(|attribute, bytes| {
            let (lt, to) = (&self.functions, bytes.as_mut_ptr().cast());
            // SAFETY: it writes no more than the length that it is given.
            lt.check("describing an algorithm", unsafe {
                lt.cublasLtMatmulAlgoConfigGetAttribute(
                    algorithm,
                    attribute,
                    to,
                    bytes.len(),
                    &mut 0,
                )
            })
        })
    }
}

impl Drop for CublasLt {
    fn drop(&mut self) {
        // SAFETY: every call and descriptor holds the library, so nothing uses the handle any more.
        let _ = self.context.enter(|| Ok(unsafe { self.functions.cublasLtDestroy(self.handle) }));
    }
}

type SetAttribute = unsafe fn(&Functions, Handle, c_int, *const c_void, usize) -> Status;
type Destroy = unsafe fn(&Functions, Handle) -> Status;

/// A layout, an operation or a preference. Each is plain memory on the host.
struct Descriptor {
    library: Arc<CublasLt>,
    handle: Handle,
    set: SetAttribute,
    destroy: Destroy,
}

impl Descriptor {
    /// # Safety
    ///
    /// The three functions must be for the same kind of descriptor.
    unsafe fn new(
        library: &Arc<CublasLt>,
        create: impl FnOnce(&Functions, &mut Handle) -> Status,
        set: SetAttribute,
        destroy: Destroy,
    ) -> Result<Self> {
        let (lt, mut handle) = (&library.functions, Handle::NULL);
        lt.check("describing the product", create(lt, &mut handle))?;
        Ok(Self { library: library.clone(), handle, set, destroy })
    }

    fn with<T: Copy>(self, attribute: c_int, value: T) -> Result<Self> {
        let lt = &self.library.functions;
        // SAFETY: the function suits the handle. It checks the value's size, and copies it.
        let status = unsafe {
            (self.set)(lt, self.handle, attribute, from_ref(&value).cast(), size_of::<T>())
        };
        lt.check("describing the product", status).map(|()| self)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the function suits the handle, and a launch has copied what it needs.
        unsafe { (self.destroy)(&self.library.functions, self.handle) };
    }
}

/// A product that has been described to the library.
struct Call {
    library: Arc<CublasLt>,
    product: Product,
    /// Of the left and the right operand, and of the result.
    layouts: [Descriptor; 3],
}

impl Call {
    fn new(library: &Arc<CublasLt>, request: &Request<'_>) -> Result<Self> {
        let product = Product::new(request)?;
        let layout = |Matrix { kind, rows, columns, .. }| {
            // SAFETY: all three are for layouts.
            let layout = unsafe {
                Descriptor::new(
                    library,
                    |lt, it| {
                        lt.cublasLtMatrixLayoutCreate(it, kind, rows as u64, columns as u64, rows)
                    },
                    Functions::cublasLtMatrixLayoutSetAttribute,
                    Functions::cublasLtMatrixLayoutDestroy,
                )
            };
            let offset = if product.batch > 1 { rows * columns } else { 0 };
            layout?.with(LAYOUT_BATCH_COUNT, product.batch)?.with(LAYOUT_BATCH_OFFSET, offset)
        };
        let layouts = [layout(product.left)?, layout(product.right)?, layout(product.result)?];
        Ok(Self { library: library.clone(), product, layouts })
    }

    /// An operation holds its bias's address, so each launch has its own.
    fn operation(&self, locate: impl Fn(usize) -> Address) -> Result<Descriptor> {
        let Product { left, right, bias, epilogue, .. } = self.product;
        let (compute, scale) = self.product.arithmetic();
        // SAFETY: all three are for operations.
        let operation = unsafe {
            Descriptor::new(
                &self.library,
                |lt, it| lt.cublasLtMatmulDescCreate(it, compute, scale),
                Functions::cublasLtMatmulDescSetAttribute,
                Functions::cublasLtMatmulDescDestroy,
            )
        };
        operation?
            .with(DESC_TRANSPOSE_A, i32::from(left.is_transposed))?
            .with(DESC_TRANSPOSE_B, i32::from(right.is_transposed))?
            .with(DESC_EPILOGUE, epilogue)?
            .with(DESC_BIAS_POINTER, bias.map_or(0, locate))
    }

    /// The library's best guesses, in order. The context must be current.
    fn suggestions(&self, wanted: usize) -> Result<Vec<Suggestion>> {
        // SAFETY: all three are for preferences.
        let preference = unsafe {
            Descriptor::new(
                &self.library,
                |lt, it| lt.cublasLtMatmulPreferenceCreate(it),
                Functions::cublasLtMatmulPreferenceSetAttribute,
                Functions::cublasLtMatmulPreferenceDestroy,
            )
        };
        let preference = preference?
            .with(PREF_MAX_WORKSPACE_BYTES, MAX_WORKSPACE_BYTES as u64)?
            .with(PREF_REDUCTION_MASK, self.product.allowed_reductions())?
            .with(PREF_NUMERICAL_MASK, self.product.allowed_numerics())?;
        let (operation, [a, b, c]) = (self.operation(|_| ANY_BIAS)?, self.handles());
        let CublasLt { functions: lt, handle, .. } = &*self.library;
        let (mut found, mut count) = (vec![Suggestion::default(); wanted], 0);
        let (operation, preference, room) = (operation.handle, preference.handle, wanted as c_int);
        // SAFETY: the descriptors are alive, and the list has the room that is passed.
        lt.check("choosing an algorithm", unsafe {
            let found = found.as_mut_ptr();
            lt.cublasLtMatmulAlgoGetHeuristic(
                *handle, operation, a, b, c, c, preference, room, found, &mut count,
            )
        })?;
        found.truncate(count as usize);
        found.retain(|suggestion| suggestion.status == 0);
        Ok(found)
    }

    /// The algorithm with this configuration, if it takes the product. The context must be current.
    fn configured(&self, configuration: Configuration) -> Result<Suggestion> {
        let CublasLt { functions: lt, handle, .. } = &*self.library;
        let check = |status| lt.check("configuring the algorithm", status);
        let ((compute, scale), id) = (self.product.arithmetic(), configuration.id());
        let (input, output) = (self.product.left.kind, self.product.result.kind);
        let (mut algorithm, mut checked) = (Algorithm::default(), Suggestion::default());
        let (operation, [a, b, c]) = (self.operation(|_| ANY_BIAS)?, self.handles());
        // SAFETY: the descriptors are alive, each value has the length that is passed, and the
        // library checks every number.
        unsafe {
            let it = &mut algorithm;
            check(lt.cublasLtMatmulAlgoInit(
                *handle, compute, scale, input, input, output, output, id, it,
            ))?;
            configuration.write(|attribute, bytes| {
                let value = bytes.as_ptr().cast();
                check(lt.cublasLtMatmulAlgoConfigSetAttribute(it, attribute, value, bytes.len()))
            })?;
            check(lt.cublasLtMatmulAlgoCheck(
                *handle,
                operation.handle,
                a,
                b,
                c,
                c,
                it,
                &mut checked,
            ))?;
        }
        if checked.workspace_bytes > MAX_WORKSPACE_BYTES {
            return Err(Error::call("the algorithm needs too large a workspace"));
        }
        checked.algorithm = algorithm;
        Ok(checked)
    }

    fn check_precision(&self, algorithm: &Algorithm) -> Result<()> {
        let (lt, mut numerics) = (&self.library.functions, 0u64);
        // SAFETY: the attribute is a u64.
        lt.check("describing an algorithm", unsafe {
            let (to, bytes) = ((&raw mut numerics).cast(), size_of::<u64>());
            lt.cublasLtMatmulAlgoCapGetAttribute(algorithm, CAP_NUMERICAL_FLAGS, to, bytes, &mut 0)
        })?;
        let reduction = self.library.configuration(algorithm)?.reduction();
        if numerics & !self.product.allowed_numerics() != 0
            || reduction & !self.product.allowed_reductions() != 0
        {
            return Err(Error::call("the algorithm computes with less precision than f32"));
        }
        Ok(())
    }

    fn bind(
        self: &Arc<Self>,
        Suggestion { algorithm, workspace_bytes, .. }: Suggestion,
        Arguments { tensors, workspace, .. }: Arguments,
    ) -> Result<impl Fn(Handle) -> Result<()> + use<>> {
        let Product { left, right, result, addend, .. } = self.product;
        let [left, right, result] = [left, right, result].map(|matrix| tensors[matrix.position]);
        let addend = addend.map_or(result, |position| tensors[position]);
        let (call, operation) = (self.clone(), self.operation(|position| tensors[position])?);
        Ok(move |stream| {
            let CublasLt { functions: lt, handle, .. } = &*call.library;
            let ([a, b, c], factors, operation) =
                (call.handles(), call.product.factors(), &operation);
            let [alpha, beta] = factors.each_ref().map(|factor| from_ref(factor).cast());
            // SAFETY: `Product::new` has checked each tensor's size against its layout, and the
            // library has accepted the algorithm for those layouts and this much workspace.
            lt.check("cuBLASLt's product", unsafe {
                lt.cublasLtMatmul(
                    *handle,
                    operation.handle,
                    alpha,
                    left,
                    a,
                    right,
                    b,
                    beta,
                    addend,
                    c,
                    result,
                    c,
                    &algorithm,
                    workspace,
                    workspace_bytes,
                    stream,
                )
            })
        })
    }

    fn handles(&self) -> [Handle; 3] {
        self.layouts.each_ref().map(|layout| layout.handle)
    }
}
