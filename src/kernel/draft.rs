//! A kernel file with everything that it names read in, before it joins a registry.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use super::function::Function;
use super::schema::{FileTable, OperationKey};
use super::shader::{Source, Structs};
use super::template::Materials;
use super::{Operation, Value, elementwise};
use crate::document::{Contents, Document};
use crate::error::{Error, Result};

pub(crate) struct Draft {
    pub(super) table: FileTable,
    pub(super) materials: Materials,
}

impl Draft {
    /// `read` gives a file by its path from this one.
    pub(super) fn new(
        mut file: Document,
        mut functions: HashMap<String, Function>,
        parameters: HashMap<String, Value>,
        is_built_in: bool,
        mut read: impl FnMut(&str) -> Result<Contents>,
    ) -> Result<Self> {
        let (mut table, mut shader) = (file.parse_toml::<FileTable>()?, None);
        if let OperationKey::New(operation) = table.operation.get_ref()
            && let Some(arg) =
                operation.args.iter().find(|arg| arg.limits.is_some() && !is_built_in)
        {
            return Err(
                file.error(arg.name.span(), "`limits` is for built-in operations; use `range`")
            );
        }
        if !table.elementwise.is_empty() {
            let OperationKey::New(operation) = table.operation.get_ref() else {
                return Err(file.error(
                    table.operation.span(),
                    "`[elementwise]` needs an `[operation]` table",
                ));
            };
            // Its own mistakes come first, so that none shows in what is made of it.
            Operation::parse(operation, &Structs::new(Vec::new()), &file)?;
            let made = elementwise::kernels(operation, &table.elementwise, &file, is_built_in)?;
            functions.insert(elementwise::FUNCTION.into(), made.function);
            shader = Some(Contents {
                name: format!("the shader for {}", file.name),
                bytes: made.shader.into(),
            });
            file.text += &made.toml;
            table = file.parse_toml()?;
        }
        let mut read = |name: &str| {
            shader.clone().filter(|_| name == elementwise::SHADER).map_or_else(|| read(name), Ok)
        };
        let extends = matches!(table.operation.get_ref(), OperationKey::Existing(_));
        let (mut sources, mut in_order) = (HashMap::new(), Vec::new());
        for (path, may_be_template) in table.sources() {
            if let Entry::Vacant(place) = sources.entry((path.to_string(), may_be_template)) {
                let located =
                    |name: &str| read(name).map_err(|error| file.error(path.span(), error));
                let mut source = Source::load(path.get_ref(), may_be_template, located)?;
                if shader.is_some() && path.get_ref() == elementwise::SHADER {
                    source.rewrite = Some(elementwise::rewrite);
                }
                let source = Arc::new(source);
                in_order.push(source.clone());
                place.insert(source);
            }
        }
        let draft = Self {
            table,
            materials: Materials {
                file,
                sources,
                structs: Structs::new(in_order),
                functions,
                parameters,
                extends,
                is_built_in,
            },
        };

        let mut seen = HashSet::new();
        let repeated = draft.kernel_names().position(|name| name.is_empty() || !seen.insert(name));
        match repeated {
            Some(position) => Err(draft.mistake(position, "each kernel needs a name of its own")),
            None => Ok(draft),
        }
    }

    pub fn name(&self) -> &str {
        &self.materials.file.name
    }

    pub fn operation_name(&self) -> &str {
        match self.table.operation.get_ref() {
            OperationKey::Existing(name) => name,
            OperationKey::New(table) => table.name.get_ref(),
        }
    }

    /// Whether it has an `[operation]` table, and does not only add kernels.
    pub fn defines_operation(&self) -> bool {
        !self.materials.extends
    }

    pub fn operation(&self) -> Result<Option<Operation>> {
        let Materials { structs, file, .. } = &self.materials;
        match self.table.operation.get_ref() {
            OperationKey::Existing(_) => Ok(None),
            OperationKey::New(table) => Operation::parse(table, structs, file).map(Some),
        }
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.table.kernel.iter().map(|kernel| kernel.name.get_ref().as_str())
    }

    pub fn fixed_parameters(&self) -> impl Iterator<Item = &str> {
        self.table.kernel.iter().flat_map(|kernel| kernel.params.keys()).map(String::as_str)
    }

    /// An error at the line that names the operation.
    pub fn error(&self, message: impl Display) -> Error {
        let span = match self.table.operation.get_ref() {
            OperationKey::Existing(_) => self.table.operation.span(),
            OperationKey::New(table) => table.name.span(),
        };
        self.materials.file.error(span, message)
    }

    /// An error at the line that names one of its kernels.
    pub fn mistake(&self, position: usize, message: impl Display) -> Error {
        let name = &self.table.kernel[position].name;
        self.materials.file.error(name.span(), format!("`{name}`: {message}"))
    }
}
