//! What decides a pass's dispatches, besides its formulas: nested loops, two tensors that trade places,
//! and a count of workgroups that is on the device.

use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;
use toml::Spanned;

use crate::document::Document;
use crate::error::{Error, Result, suggest};
use crate::kernel::expression::{Expression, Known, Scope};
use crate::kernel::operation::Data;
use crate::kernel::schema::{KernelTable, PassTable, RepeatEntry};
use crate::kernel::{DType, TensorArg, Value};

/// The most loops around one pass.
const MAX_LOOPS: usize = 4;

/// The value of each loop's counter in one turn.
pub(super) type Counters = SmallVec<[usize; MAX_LOOPS]>;

#[derive(Default)]
pub(super) struct Control {
    /// Each counter's slot, and how many times it loops. The outermost is first.
    pub loops: Vec<(usize, Expression)>,
    /// The positions of the tensor that each turn reads, and of the scratch tensor that it writes.
    pub swap: Option<[usize; 2]>,
    /// The position of the tensor that holds the workgroups.
    pub indirect: Option<usize>,
}

fn loops_of(pass: &PassTable) -> Option<(&Spanned<RepeatEntry>, &IndexMap<String, Value>)> {
    match pass.repeat.as_ref().map(|entry| (entry, entry.get_ref()))? {
        (entry, RepeatEntry::Loops(loops)) => Some((entry, loops)),
        (_, RepeatEntry::Times(_)) => None,
    }
}

/// Adds the counters of a kernel's loops to its scope. Several passes may have one name.
pub(super) fn declare_counters(
    kernel: &KernelTable,
    scope: &mut Scope,
    file: &Document,
) -> Result<()> {
    let mut declared = IndexSet::new();
    for (entry, loops) in kernel.pass.iter().filter_map(|pass| loops_of(pass.get_ref())) {
        if !(1..=MAX_LOOPS).contains(&loops.len()) {
            return Err(file.error(entry.span(), format!("`repeat` takes 1 to {MAX_LOOPS} loops")));
        }
        for name in loops.keys().filter(|&name| declared.insert(name)) {
            scope.declare(name, Known::PerDispatch).map_err(|why| file.error(entry.span(), why))?;
        }
    }
    Ok(())
}

impl Control {
    /// `buffers` names the arguments, and then the scratch tensors.
    pub fn parse(
        table: &PassTable,
        (args, buffers): (&[TensorArg], &[&str]),
        scope: &Scope,
        file: &Document,
    ) -> Result<Self> {
        let find = |name: &Spanned<String>| {
            buffers.iter().position(|buffer| buffer == name.get_ref()).ok_or_else(|| {
                let hint = suggest(name.get_ref(), buffers.iter().copied());
                file.error(name.span(), format!("there is no tensor `{name}`{hint}"))
            })
        };
        let mut control = Self::default();
        if let Some((entry, loops)) = loops_of(table) {
            for (name, times) in loops {
                let times = scope.parse(
                    &times.to_string(),
                    file.place(entry.span()),
                    Known::PerDispatch,
                )?;
                control.loops.extend(scope.slot(name).map(|slot| (slot, times)));
            }
        }
        if let Some([first, second]) = &table.swap {
            let pair @ [read, written] = [find(first)?, find(second)?];
            let is_input = args.get(read).is_some_and(|arg| !arg.access.writes());
            if is_input || written < args.len() || read == written {
                return Err(file.error(
                    first.span(),
                    "`swap` takes a tensor that the kernel may write, and then a scratch tensor",
                ));
            }
            control.swap = Some(pair);
        }
        if let Some(name) = &table.indirect {
            let position = find(name)?;
            let fail = |why: &str| Err(file.error(name.span(), format!("`{name}` {why}")));
            match args.get(position) {
                Some(arg) if !matches!(arg.dtypes[..], [DType::U32 | DType::Struct(_)]) => {
                    return fail("holds the workgroups, so it must be of `u32` or of a struct");
                }
                // Hard data would start 2^48 workgroups.
                Some(arg)
                    if arg.access.reads()
                        && arg.range.is_none()
                        && arg.data != Some(Data::Real) =>
                {
                    return fail(
                        "holds the workgroups, so it needs a `range` or `data = \"real\"`",
                    );
                }
                _ => control.indirect = Some(position),
            }
        }
        Ok(control)
    }

    pub fn is_plain(&self) -> bool {
        self.loops.is_empty() && self.swap.is_none() && self.indirect.is_none()
    }

    /// The counters in each turn of its loops. Each step of any loop is taken from `left`.
    pub fn turns(&self, frame: &mut [Value], left: &mut usize) -> Result<Vec<Counters>> {
        let mut turns = vec![Counters::new()];
        for (_, times) in &self.loops {
            let mut inner = Vec::new();
            for outer in &turns {
                self.set(outer, frame);
                let count = times.count(frame, "times")?;
                if inner.len() + count > *left {
                    return Err(Error::call(times.error(frame, "makes too many dispatches,")));
                }
                inner.extend((0..count).map(|it| outer.iter().copied().chain([it]).collect()));
            }
            turns = inner;
        }
        *left -= turns.len();
        Ok(turns)
    }

    /// Gives its counters these values, and 0 to any that are left.
    pub fn set(&self, counters: &[usize], frame: &mut [Value]) {
        for (index, (slot, _)) in self.loops.iter().enumerate() {
            frame[*slot] = counters.get(index).copied().unwrap_or(0).into();
        }
    }
}
