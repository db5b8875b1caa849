//! Compiling a shader or a user's source into a function of the device.

use std::ffi::CString;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DeviceKind;
use kernelyard_core::kernel::source::Interface;
use kernelyard_shader::{Barriers, BinaryCache, BinaryKey, barriers, translate};
use kernelyard_shader::{CFunction, ENTRY, Options, Pass, Shader, ShaderCompiler};

use super::api::{Api, Build};
use super::c_pipeline::CPipeline;
use super::c_type::Module;

/// A driver for the CPU may keep the variables of a whole workgroup on one thread's stack, and
/// overflow it unchecked. This is half of the usual stack.
const MAX_SOFTWARE_STACK_BYTES: u64 = 4 << 20;

pub(crate) struct Compiler<A> {
    pub api: Arc<A>,
    pub kind: DeviceKind,
    pub driver: String,
    /// Names the device's model and its compiler, on which a binary depends.
    pub identity: String,
    pub cache: Option<BinaryCache>,
}

/// A function that is ready to launch.
pub(crate) enum Pipeline<A: Api> {
    Translated { function: Arc<A::Function>, local_size: [u32; 3] },
    C(Box<CPipeline<A>>),
}

impl<A: Api> ShaderCompiler for Compiler<A> {
    type Pipeline = Pipeline<A>;

    fn compile(&self, shader: Shader, is_built_in: bool) -> Result<Pass<Pipeline<A>>> {
        let mut options = A::DIALECT.compiler_options().to_vec();
        if self.kind == DeviceKind::SoftwareGpu {
            check_stack(&shader)?;
            // Once PoCL's optimiser has merged some blocks, its loops between barriers can send
            // every thread the first one's way. A user's reference has no proof to catch that.
            match if is_built_in { Barriers::None } else { barriers(&shader) } {
                Barriers::None => {}
                // Later versions do so even without the optimiser.
                Barriers::InABranch if is_pocl_4_or_later(&self.driver) => {
                    let why = "this driver may miscompile a barrier inside an `if` or a `switch`; \
                               move the barrier out of it, or use another device";
                    return Err(Error::kernel(why).at(&shader.interface.place));
                }
                _ => options.push("-cl-opt-disable"),
            }
        }
        let source = translate(&shader, Options { dialect: A::DIALECT, is_built_in })?;
        let function = self
            .function(&source, &options, ENTRY)
            .map_err(|error| error.at(&shader.interface.place))?;
        let (function, local_size) = (Arc::new(function), shader.interface.local_size);
        Ok(Pass {
            pipeline: Pipeline::Translated { function, local_size },
            bindings: shader.bindings,
        })
    }

    fn compile_c(&self, mut function: CFunction) -> Result<Pass<Pipeline<A>>> {
        let (module, bindings) = (self.module(&function)?, std::mem::take(&mut function.bindings));
        // SAFETY: the module was compiled for this model of device.
        let pipeline = unsafe { CPipeline::new(&*self.api, module, function) }?;
        Ok(Pass { pipeline: Pipeline::C(pipeline.into()), bindings })
    }
}

impl<A: Api> Compiler<A> {
    /// A user's function. It is compiled only if the cache lacks it.
    fn module(&self, function: &CFunction) -> Result<Module> {
        let cache = match &self.cache {
            // The key could not tell that such a file has been edited.
            Some(cache) if !function.may_read_other_files() => cache,
            _ => return self.api.compile_c(function),
        };
        let Interface { name, text, .. } = &function.interface;
        // Only as many parameters are described as it takes to check this many arguments.
        let count = function.arguments.len().to_string();
        let parts = [&self.identity, name, text, &count].into_iter().chain(&function.options);
        let key = BinaryKey::new(&Vec::from_iter(parts.map(String::as_str)));
        if let Some(module) = cache.get(key).and_then(|bytes| Module::from_bytes(&bytes)) {
            return Ok(module);
        }
        let module = self.api.compile_c(function)?;
        cache.insert(key, &module.to_bytes());
        Ok(module)
    }

    /// The function `entry` of some source text. It is compiled only if the cache lacks its binary.
    pub fn function(&self, source: &str, options: &[&str], entry: &str) -> Result<A::Function> {
        let entry = CString::new(entry).map_err(Error::kernel)?;
        let build = Build { options, entry: &entry };
        let Some(cache) = &self.cache else { return self.api.compile(source, build, None) };
        let key = BinaryKey::new(&[&[&self.identity, source], options].concat());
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
    let bytes =
        threads * (u64::from(shader.memory.private_bytes) + u64::from(shader.memory.value_bytes));
    if bytes <= MAX_SOFTWARE_STACK_BYTES {
        return Ok(());
    }
    let message = format!(
        "the variables of a workgroup's threads take {bytes} bytes, and OpenCL on a CPU takes {MAX_SOFTWARE_STACK_BYTES}"
    );
    Err(Error::kernel(message).at(&shader.interface.place))
}

fn is_pocl_4_or_later(driver: &str) -> bool {
    let version = driver.strip_prefix("OpenCL, Portable Computing Language ");
    version
        .is_some_and(|it| it.split('.').next().and_then(|major| major.parse().ok()) >= Some(4u32))
}
