fn main() {
    // macOS needs these when cargo builds the module without maturin, as scripts/test does.
    pyo3_build_config::add_extension_module_link_args();
}
