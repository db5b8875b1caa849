//! Compiling a shader into a function of the device.

use std::ffi::CString;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DeviceKind;
use kernelyard_shader::{ENTRY, Options, Pass, Shader, ShaderCompiler, translate};

use super::api::{Api, Build};
use super::binary_cache::{BinaryCache, Key};

/// A driver for the CPU may keep the variables of a whole workgroup on one thread's stack, and
/// overflow it unchecked. This is half of the usual stack.
const MAX_SOFTWARE_STACK_BYTES: u64 = 4 << 20;

pub(crate) struct Compiler<A> {
    pub api: Arc<A>,
    pub kind: DeviceKind,
    /// Names the device's model and its compiler, on which a binary depends.
    pub identity: String,
    pub cache: Option<BinaryCache>,
}

/// A translated shader, ready to launch.
pub(crate) struct Pipeline<A: Api> {
    pub function: Arc<A::Function>,
    pub local_size: [u32; 3],
}

impl<A: Api> ShaderCompiler for Compiler<A> {
    type Pipeline = Pipeline<A>;

    fn compile(&self, shader: Shader, is_built_in: bool) -> Result<Pass<Pipeline<A>>> {
        if self.kind == DeviceKind::SoftwareGpu {
            check_stack(&shader)?;
        }
        let source = translate(&shader, Options { dialect: A::DIALECT, is_built_in })?;
        let function = self
            .function(&source, A::DIALECT.compiler_options(), ENTRY)
            .map_err(|error| error.at(&shader.interface.place))?;
        let pipeline =
            Pipeline { function: Arc::new(function), local_size: shader.interface.local_size };
        Ok(Pass { pipeline, bindings: shader.bindings })
    }
}

impl<A: Api> Compiler<A> {
    /// The function `entry` of some source text. It is compiled only if the cache lacks its binary.
    pub fn function(&self, source: &str, options: &[&str], entry: &str) -> Result<A::Function> {
        let entry = CString::new(entry).map_err(Error::kernel)?;
        let build = Build { options, entry: &entry };
        let Some(cache) = &self.cache else { return self.api.compile(source, build, None) };
        let key = Key::new(&[&[&self.identity, source], options].concat());
        if let Some(binary) = cache.get(key)
            // SAFETY: the key names the device's model, its compiler and the options, and the cache
            // checks that a binary is whole.
            && let Ok(function) = unsafe { self.api.load(&binary, build) }
        {
            return Ok(function);
        }
        self.api.compile(source, build, Some(&|binary| cache.insert(key, binary)))
    }
}

fn check_stack(shader: &Shader) -> Result<()> {
    let threads: u64 = shader.interface.local_size.into_iter().map(u64::from).product();
    let bytes = threads * u64::from(shader.memory.private_bytes);
    if bytes <= MAX_SOFTWARE_STACK_BYTES {
        return Ok(());
    }
    let message = format!(
        "the variables of a workgroup's threads take {bytes} bytes, and OpenCL on a CPU takes {MAX_SOFTWARE_STACK_BYTES}"
    );
    Err(Error::kernel(message).at(&shader.interface.place))
}
