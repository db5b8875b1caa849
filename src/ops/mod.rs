//! The built-in operations. Each is a kernel file, in the same format as a user's.
//!
//! Where a family shares its text, a `$name` in it stands for what differs.

/// A file with these shaders from beside the caller, and these functions from its `cpu.rs`.
macro_rules! kernel_file {
    ($name:expr, $toml:expr, [$($source:literal),*], [$($function:ident),*]) => {
        crate::kernel::KernelFile::built_in(&format!("(built-in {})", $name), &crate::ops::with_limits($toml))
            $(.source($source, include_str!($source)))*
            $(.function(stringify!($function), &crate::ops::version(include_str!("cpu.rs")), cpu::$function))*
    };
}

mod attention;
mod conv2d;
mod elementwise;
mod matmul;
mod movement;
mod norm;
mod numbers;
mod reduce;
mod softmax;

use crate::kernel::{EXP_SOURCE, KernelFile, source_version};

/// The files that CPU kernels share, each after the text by which a caller shows that it uses it.
const SHARED: [(&str, &str); 3] = [
    ("crate::ops::matmul", include_str!("matmul/cpu.rs")),
    ("crate::ops::numbers", include_str!("numbers.rs")),
    ("exp(", EXP_SOURCE),
];

pub(crate) fn files() -> impl Iterator<Item = KernelFile> {
    (matmul::files().into_iter())
        .chain(elementwise::files())
        .chain([softmax::file(), attention::file(), conv2d::file()])
        .chain(norm::files())
        .chain(reduce::files())
        .chain(movement::files())
}

/// Fills in the most terms that a kernel may add up in one f32, since the sum's last place grows
/// past them. A row's terms are of one sign and much alike, so they are lost sooner than a product's.
fn with_limits(toml: &str) -> String {
    toml.replace("$row_terms", "131_072").replace("$product_terms", "2_097_152")
}

/// The version of the functions in a `cpu.rs`, which follows all the code of ours that they run.
fn version(source: &str) -> String {
    source_version(source, shared_by(source))
}

/// A shared file uses only those that are listed after it, so one pass finds them all.
fn shared_by(source: &str) -> Vec<&'static str> {
    let mut used: Vec<&'static str> = Vec::new();
    for (mention, file) in SHARED {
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
        let [matmul, numbers, exp] = SHARED.map(|(_, file)| file);
        assert_eq!(shared_by(include_str!("conv2d/cpu.rs")), [matmul, numbers, exp]);
        assert_eq!(shared_by(include_str!("norm/cpu.rs")), [numbers]);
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
            assert!(!is_ours || SHARED.iter().any(|(mention, _)| line.contains(mention)), "{line}");
        }
    }
}
