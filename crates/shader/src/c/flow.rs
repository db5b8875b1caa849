//! Statements and control flow.
//!
//! CUDA does not promise that a warp's lanes meet again after a branch, and each of its subgroup
//! operations must be told which lanes take part. So a function that uses subgroups *tracks* them
//! in `active`. Each branch or loop that matters is a *region*, at whose end all the lanes that
//! entered it meet. A lane that breaks, continues or returns notes that in `leaving`, and stops at
//! the end of each region on its way out, where the others learn that it has gone.

use naga::{Barrier, Block, Expression, Handle, Statement, SwitchCase, SwitchValue};

use super::function::FunctionWriter;
use super::program::Program;
use super::text::{Text, emit};
use super::{Dialect, Translated, unsupported_case};

/// A way to leave a block early, with its value in `leaving`.
#[derive(Clone, Copy)]
enum Jump {
    Break = 1,
    Continue = 2,
    Return = 4,
}

#[derive(Clone, Copy)]
pub(super) struct Flow {
    is_tracked: bool,
    /// The label at the end of the innermost region.
    region: Option<u32>,
    /// The label that an untracked `continue` goes to.
    continuing: u32,
    /// The label that an untracked `return` goes to, if the threads must converge first.
    returning: Option<u32>,
}

impl Flow {
    pub fn new(is_tracked: bool, text: &mut Text) -> Self {
        if is_tracked {
            emit!(text, "u32 leaving = 0;");
        }
        Self { is_tracked, region: None, continuing: 0, returning: None }
    }
}

/// The blocks directly inside a statement.
pub(super) fn blocks(statement: &Statement) -> Vec<&Block> {
    match statement {
        Statement::Block(block) => vec![block],
        Statement::If { accept, reject, .. } => vec![accept, reject],
        Statement::Switch { cases, .. } => cases.iter().map(|case| &case.body).collect(),
        Statement::Loop { body, continuing, .. } => vec![body, continuing],
        _ => Vec::new(),
    }
}

/// The set of [`Jump`]s by which a statement can be left.
fn jumps(statement: &Statement) -> u32 {
    let inner = blocks(statement).into_iter().flatten().fold(0, |all, inner| all | jumps(inner));
    match statement {
        Statement::Break => Jump::Break as u32,
        Statement::Continue => Jump::Continue as u32,
        Statement::Return { .. } => Jump::Return as u32,
        Statement::Switch { .. } => inner & !(Jump::Break as u32),
        Statement::Loop { .. } => inner & Jump::Return as u32,
        _ => inner,
    }
}

fn affects_lanes(program: &Program<'_>, statement: &Statement) -> bool {
    jumps(statement) != 0 || program.uses_subgroups(std::slice::from_ref(statement))
}

fn always_returns(statements: &[Statement]) -> bool {
    match statements.last() {
        Some(Statement::Return { .. }) => true,
        Some(last @ (Statement::Block(_) | Statement::If { .. })) => {
            blocks(last).into_iter().all(|block| always_returns(block))
        }
        _ => false,
    }
}

impl FunctionWriter<'_, '_> {
    /// PoCL sends every thread the first one's way at a branch whose arms meet only where they also
    /// meet a path that has skipped a barrier. So on OpenCL, the statements after a block's last
    /// barrier end in `converge()`, which on PoCL is one more barrier.
    pub fn block(&mut self, statements: &[Statement]) -> Translated {
        if self.program.options.dialect != Dialect::OpenCl {
            return self.statements(statements);
        }
        let Some(last) = statements.iter().rposition(|it| self.program.has_barrier(it)) else {
            return self.statements(statements);
        };
        let (head, tail) = statements.split_at(last + 1);
        self.statements(head)?;
        let leaving = tail.iter().fold(0, |all, statement| all | jumps(statement));
        let returns = leaving == Jump::Return as u32 && always_returns(tail);
        // A barrier must not be added where only some of the threads might reach it.
        if tail.is_empty() || jumps(&statements[last]) != 0 || (leaving != 0 && !returns) {
            return self.statements(tail);
        }
        let id = self.new_id();
        self.flow.returning = Some(id);
        self.statements(tail)?;
        self.flow.returning = None;
        emit!(self.text, "end{id}: converge();");
        if returns {
            self.jump(Jump::Return);
        }
        Ok(())
    }

    fn statements(&mut self, statements: &[Statement]) -> Translated {
        for statement in statements {
            let outer = self.flow;
            if outer.is_tracked && !affects_lanes(self.program, statement) {
                self.flow = Flow { is_tracked: false, region: None, ..outer };
            }
            self.statement(statement)?;
            self.flow = outer;
        }
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Translated {
        match *statement {
            Statement::Emit(ref range) => range.clone().try_for_each(|it| self.evaluate(it))?,
            Statement::Block(ref block) => self.scoped("", |this| this.block(block))?,
            Statement::If { condition, ref accept, ref reject } if self.flow.is_tracked => {
                self.region(None, |this| {
                    emit!(this.text, "active = same_branch(active, {});", this.value(condition)?);
                    this.if_else(condition, accept, reject)
                })?;
            }
            Statement::If { condition, ref accept, ref reject } => {
                self.if_chain(condition, accept, reject)?
            }
            Statement::Switch { selector, ref cases } => {
                self.region(Some(Jump::Break), |this| this.switch(selector, cases))?;
            }
            Statement::Loop { ref body, ref continuing, break_if } => self
                .region(Some(Jump::Break), |this| {
                    this.scoped("for (;;) ", |this| this.iteration(body, continuing, break_if))
                })?,
            Statement::Break => self.jump(Jump::Break),
            Statement::Continue => self.jump(Jump::Continue),
            Statement::Return { value } => {
                if let Some(value) = value {
                    emit!(self.text, "result = {};", self.value(value)?);
                }
                self.jump(Jump::Return);
            }
            Statement::Call { function, ref arguments, result } => {
                let lanes =
                    if self.program.callee_uses_subgroups(function) { ", active" } else { "" };
                let arguments = arguments.iter().map(|&it| Ok(format!(", {}", self.value(it)?)));
                let call = format!(
                    "fn{}(g{lanes}{})",
                    function.index(),
                    arguments.collect::<Translated<String>>()?
                );
                match result {
                    Some(result) => _ = self.define(result, &call)?,
                    None => emit!(self.text, "{call};"),
                }
            }
            Statement::Store { pointer, value } => self.store(pointer, value)?,
            Statement::Atomic { pointer, fun, value, result } => {
                self.atomic(pointer, fun, value, result)?
            }
            Statement::ControlBarrier(Barrier::SUB_GROUP) => {
                emit!(self.text, "__syncwarp(active);")
            }
            Statement::ControlBarrier(Barrier::WORK_GROUP) => {
                emit!(self.text, "workgroup_barrier();")
            }
            Statement::ControlBarrier(_) => emit!(self.text, "storage_barrier();"),
            Statement::WorkGroupUniformLoad { pointer, result } => {
                emit!(self.text, "workgroup_barrier();");
                self.load(result, pointer)?;
                emit!(self.text, "workgroup_barrier();");
            }
            Statement::SubgroupBallot { result, predicate } => self.ballot(result, predicate)?,
            Statement::SubgroupGather { mode, argument, result } => {
                self.gather(result, mode, argument)?
            }
            Statement::SubgroupCollectiveOperation { op, collective_op, argument, result } => {
                self.collective(result, op, collective_op, argument)?;
            }
            Statement::CooperativeStore { target, data } => self.store_fragment(target, data)?,
            ref other => return unsupported_case("statement", other),
        }
        Ok(())
    }

    fn jump(&mut self, jump: Jump) {
        match (self.flow.region, jump) {
            (Some(end), _) => emit!(self.text, "leaving = {}; goto end{end};", jump as u32),
            (None, Jump::Break) => emit!(self.text, "break;"),
            (None, Jump::Continue) => emit!(self.text, "goto end{};", self.flow.continuing),
            (None, Jump::Return) => match self.flow.returning {
                Some(end) => emit!(self.text, "goto end{end};"),
                None => emit!(self.text, "{}", self.return_statement()),
            },
        }
    }

    /// Writes `body` as a region, if lanes are tracked. Jumps of the kind `target` end there.
    fn region(
        &mut self,
        target: Option<Jump>,
        body: impl FnOnce(&mut Self) -> Translated,
    ) -> Translated {
        if !self.flow.is_tracked {
            return body(self);
        }
        let id = self.new_id();
        let outer = self.flow.region.replace(id);
        emit!(self.text, "u32 entered{id} = active;");
        self.scoped("", body)?;
        self.flow.region = outer;
        emit!(self.text, "end{id}: leaving &= ~{}u;", target.map_or(0, |jump| jump as u32));
        emit!(self.text, "active = __ballot_sync(entered{id}, leaving == 0);");
        match outer {
            Some(end) => emit!(self.text, "if (leaving != 0) goto end{end};"),
            None => emit!(self.text, "if (leaving != 0) {}", self.return_statement()),
        }
        Ok(())
    }

    fn if_else(
        &mut self,
        condition: Handle<Expression>,
        accept: &Block,
        reject: &Block,
    ) -> Translated {
        self.scoped(&format!("if ({}) ", self.value(condition)?), |this| this.block(accept))?;
        if reject.is_empty() { Ok(()) } else { self.scoped("else ", |this| this.block(reject)) }
    }

    /// naga nests each `else if` in the one before. They are written flat, since clang takes only
    /// 256 levels of braces.
    fn if_chain<'s>(
        &mut self,
        mut condition: Handle<Expression>,
        mut accept: &'s Block,
        mut reject: &'s Block,
    ) -> Translated {
        if !matches!(reject.last(), Some(Statement::If { .. })) {
            return self.if_else(condition, accept, reject);
        }
        let id = self.new_id();
        self.scoped("", |this| {
            while let [before @ .., Statement::If { condition: next, accept: then, reject: rest }] =
                &reject[..]
            {
                this.scoped(&format!("if ({}) ", this.value(condition)?), |this| {
                    this.block(accept).map(|()| emit!(this.text, "goto end{id};"))
                })?;
                this.block(before)?;
                (condition, accept, reject) = (*next, then, rest);
            }
            this.if_else(condition, accept, reject)
        })?;
        emit!(self.text, "end{id}:;");
        Ok(())
    }

    fn switch(&mut self, selector: Handle<Expression>, cases: &[SwitchCase]) -> Translated {
        let opening = format!("switch ((u32){}) ", self.value(selector)?);
        let label = |case: &SwitchCase| match case.value {
            SwitchValue::I32(value) => format!("case {}u: ", value as u32),
            SwitchValue::U32(value) => format!("case {value}u: "),
            SwitchValue::Default => "default: ".into(),
        };
        // naga writes `case 1, 2` as an empty case that falls through.
        let clauses = cases.split_inclusive(|case| !case.fall_through);
        let clauses = Vec::from_iter(
            clauses.map(|clause| (String::from_iter(clause.iter().map(label)), clause)),
        );
        if self.flow.is_tracked {
            let numbered = clauses
                .iter()
                .enumerate()
                .map(|(at, (labels, _))| format!("{labels}clause = {at}; break; "));
            emit!(self.text, "u32 clause = 0; {opening}{{ {}}}", String::from_iter(numbered));
            emit!(self.text, "active = __match_any_sync(active, clause);");
        }
        self.scoped(&opening, |this| {
            clauses.iter().try_for_each(|(labels, clause)| {
                this.scoped(labels, |this| {
                    clause.iter().try_for_each(|case| this.block(&case.body))?;
                    emit!(this.text, "break;");
                    Ok(())
                })
            })
        })
    }

    /// C++ forbids a jump past a declaration. So the body gets a block of its own from its first
    /// `continue` on, and what comes before stays in scope for `continuing`.
    fn iteration(
        &mut self,
        body: &Block,
        continuing: &Block,
        break_if: Option<Handle<Expression>>,
    ) -> Translated {
        if !self.program.options.is_built_in {
            emit!(self.text, "MAY_NOT_END;");
        }
        let first = body.iter().position(|statement| jumps(statement) & Jump::Continue as u32 != 0);
        let (always, skippable) = body.split_at(first.unwrap_or(body.len()));
        self.block(always)?;
        if first.is_some() && self.flow.is_tracked {
            self.region(Some(Jump::Continue), |this| this.block(skippable))?;
        } else if first.is_some() {
            self.flow.continuing = self.new_id();
            self.scoped("", |this| this.block(skippable))?;
            emit!(self.text, "end{}:;", self.flow.continuing);
        }
        self.block(continuing)?;
        if let Some(condition) = break_if {
            let condition = self.value(condition)?;
            if self.flow.is_tracked {
                emit!(self.text, "active = same_branch(active, {condition});");
            }
            emit!(self.text, "if ({condition}) break;");
        }
        Ok(())
    }
}
