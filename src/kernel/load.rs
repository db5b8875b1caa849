//! From a kernel file's text to a [`ParsedFile`]: its formulas become kernels, and its sources are read.

use std::collections::HashMap;
use std::sync::Arc;

use super::schema::{FileTable, KernelTable, OperationKey};
use super::shader::{CSource, ShaderSource};
use super::source::Structs;
use super::{Function, Operation, ParsedFile, Value, elementwise};
use crate::document::{Contents, Document};
use crate::error::Result;

/// `read` gives a file by its path from this one.
pub(super) fn parse(
    file: Document,
    mut functions: HashMap<String, Function>,
    parameters: HashMap<String, Value>,
    is_built_in: bool,
    mut read: impl FnMut(&str) -> Result<Contents>,
) -> Result<ParsedFile> {
    let (mut table, mut generated) = (file.parse_toml::<FileTable>()?, None);
    if !table.elementwise.is_empty() {
        let OperationKey::New(operation) = table.operation.get_ref() else {
            return Err(
                file.error(table.operation.span(), "`[elementwise]` needs an `[operation]` table")
            );
        };
        // A mistake in the signature is reported as such, and not in the code made from it.
        let signature = Operation::parse(operation, &Structs::default(), &file)?;
        let made =
            elementwise::kernels(operation, &signature, &table.elementwise, &file, is_built_in)?;
        functions.insert(elementwise::FUNCTION.into(), made.function);
        let name = format!("the shader for {}", file.name);
        generated = Some((Contents { name, bytes: made.shader.into() }, made.shader_version));
        // A group's reference is its jobs, so its formulas must be proven like any other kernel.
        let is_group = table.kernel.iter().any(|kernel| !kernel.jobs.is_empty());
        let tables = made.tables.into_iter();
        table
            .kernel
            .extend(tables.map(|it| KernelTable { reference: it.reference && !is_group, ..it }));
    }
    let modules = table.modules.clone();
    ParsedFile::new(
        file,
        table,
        functions,
        parameters,
        is_built_in,
        |file, path, may_be_template| {
            let read = |name: &str| match &generated {
                Some((shader, _)) if name == elementwise::SHADER => Ok(shader.clone()),
                _ => read(name).map_err(|error| error.at(file.place(path.span()))),
            };
            if let Some(kind) = CSource::kind_of(path.get_ref()) {
                return Ok(Arc::new(CSource::load(path.get_ref(), kind, read)?));
            }
            let mut source = ShaderSource::load(path.get_ref(), may_be_template, &modules, read)?;
            if let Some((_, version)) = &generated
                && path.get_ref() == elementwise::SHADER
            {
                source.identify_by(version);
                source.rewrite = Some(elementwise::rewrite);
            }
            Ok(Arc::new(source))
        },
    )
}
