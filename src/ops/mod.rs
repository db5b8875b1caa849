//! The built-in operations. Each is a kernel file, in the same format as a user's.
//!
//! Operations that share most of their TOML have one template, which [`render_toml`] fills in.

/// Fills in the first of these TOML files from beside the caller. It may include the others.
macro_rules! render {
    ([$($path:literal),+] $(, $name:ident = $value:expr)* $(,)?) => {
        crate::ops::render_toml(&[$(($path, include_str!($path))),+], &[$((stringify!($name), $value)),*])
    };
}

/// A kernel file with these shaders from beside the caller, and these functions from its `cpu.rs`.
macro_rules! kernel_file {
    ($name:expr, $toml:expr, [$($source:literal),*], [$($function:ident),*]) => {
        crate::kernel::KernelFile::built_in(&format!("(built-in {})", $name), $toml)
            $(.source($source, include_str!($source)))*
            $(.function(stringify!($function), &crate::ops::version(include_str!("cpu.rs")), cpu::$function))*
    };
}

mod attention;
mod concat;
mod conv2d;
mod cumsum;
mod elementwise;
mod exponentials;
pub(crate) mod fused;
pub(crate) mod history;
mod libraries;
mod matmul;
mod movement;
mod norm;
mod numbers;
mod pool;
mod products;
mod quantized;
mod reduce;
mod rope;
mod scatter_add;
mod softmax;
mod strided_copy;
mod top_k;
mod window;

pub(crate) use libraries::files as library_files;

use crate::kernel::{EXP_SOURCE, KernelFile, shader, source_version};

/// The most terms that a kernel may add up in one `f32`. Past that, rounding drops each new term.
/// A row's terms have one sign and similar sizes, so it reaches that point before a dot product.
const MAX_TERMS: [(&str, &str); 2] = [("row_terms", "131_072"), ("product_terms", "2_097_152")];

/// The files that CPU kernels share. Each is paired with a string that any code using it contains.
const SHARED_FILES: [(&str, &str); 6] = [
    ("crate::ops::exponentials", include_str!("exponentials.rs")),
    ("crate::ops::window", include_str!("window.rs")),
    ("crate::ops::products", include_str!("products.rs")),
    ("kernelyard_simd", kernelyard_simd::SOURCE),
    ("crate::ops::numbers", include_str!("numbers.rs")),
    ("exp(", EXP_SOURCE),
];

pub(crate) fn files() -> impl Iterator<Item = KernelFile> {
    (matmul::files().into_iter())
        .chain(elementwise::files())
        .chain(softmax::files())
        .chain(attention::files())
        .chain(conv2d::NAMES.map(conv2d::file))
        .chain([quantized::file()])
        .chain(pool::files())
        .chain([rope::file(), cumsum::file(), top_k::file(), concat::file()])
        .chain(scatter_add::files())
        .chain(norm::files())
        .chain(reduce::files())
        .chain(movement::files())
        .chain([strided_copy::file()])
}

/// Renders the first of `files` with these values and [`MAX_TERMS`].
fn render_toml(files: &[(&str, &str)], values: &[(&str, &str)]) -> String {
    let values = [values, MAX_TERMS.as_slice()].concat();
    shader::render(files, &values).expect("a built-in template is valid")
}

/// The version of the functions in a `cpu.rs`. It changes with that file and each shared file it
/// uses.
fn version(source: &str) -> String {
    source_version(source, shared_files_used_by(source))
}

/// The shared files that `source` uses, directly or not. One pass finds them all, because a shared
/// file uses only those listed after it.
fn shared_files_used_by(source: &str) -> Vec<&'static str> {
    let mut used: Vec<&'static str> = Vec::new();
    for (mention, file) in SHARED_FILES {
        if source.contains(mention) || used.iter().any(|text| text.contains(mention)) {
            used.push(file);
        }
    }
    used
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_kernels_version_follows_each_file_that_it_runs() {
        let [_, window, products, simd, numbers, _] = SHARED_FILES.map(|(_, file)| file);
        assert_eq!(
            shared_files_used_by(include_str!("conv2d/cpu.rs")),
            [window, products, simd, numbers]
        );
        assert_eq!(shared_files_used_by(include_str!("norm/cpu.rs")), [simd, numbers]);
        let edited = format!("{numbers}\n");
        assert_ne!(source_version("own", [numbers]), source_version("own", [&*edited]));
    }

    #[test]
    fn no_cpu_kernel_calls_a_file_of_ours_that_its_version_misses() {
        let folders = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/ops")).unwrap();
        let read =
            |folder: std::fs::DirEntry| std::fs::read_to_string(folder.path().join("cpu.rs"));
        let sources = Vec::from_iter(folders.flatten().flat_map(read));
        assert!(!sources.is_empty());
        for line in sources.iter().flat_map(|source| source.lines()) {
            let is_ours = line.contains("crate::ops::") || line.contains("super::");
            assert!(
                !is_ours || SHARED_FILES.iter().any(|(mention, _)| line.contains(mention)),
                "{line}"
            );
        }
    }
}
