//! What a kernel adds to an identity. See [`fingerprint`](crate::kernel::fingerprint).

use super::{Code, KernelTemplate, LibraryCall, Pass, Scratch};
use crate::kernel::expression::Known;
use crate::kernel::fingerprint::{Encoded, Fingerprint, map, record, tuple};
use crate::kernel::operation::Typed;
use crate::kernel::source::{Bound, CCall};

impl KernelTemplate {
    /// Its fingerprint. Slots and tensors are numbered as in its own revision of the signature, so
    /// that later revisions do not change it.
    pub(super) fn identify(&self) -> Fingerprint {
        let scratch = Vec::from_iter(self.scratch.iter().map(|each| self.encode_scratch(each)));
        // `strides` is no part of it, since views are separate problems with their own proofs.
        let is_own = |&(name, _): &(&str, Known)| {
            let slot = self.scope.slot(name).unwrap_or_default();
            self.strides.iter().all(|arg| !arg.slots.contains(&slot))
        };
        let scope = tuple("Scope", &[&map(self.scope.visible().filter(is_own))]);
        let own = tuple("", &[&self.name, &scope, &self.derived, &scratch]);
        let mut start = self.signature().fingerprint.and(own);
        // A proof at a wider tolerance must not outlast the key.
        if let Some(dtype) = self.reduced_precision {
            start = start.and(dtype.to_string());
        }
        if let Some(LibraryCall { library, function, bind }) = &self.call {
            let bind = map(bind.iter().map(|(key, it)| (key.as_str(), self.encode_bound(it))));
            start = start.and(tuple("", &[library, function, &bind]));
        }
        match &self.code {
            Code::Function(function) => start.and(&function.version),
            Code::External(version) => start.and(tuple("External", &[version])),
            Code::Jobs(_, jobs) => jobs.iter().fold(start, |all, job| {
                let bind =
                    map(job.bind.iter().map(|(key, it)| (key.as_str(), self.encode_bound(it))));
                let references =
                    job.kernels.references.iter().zip(&job.kernels.reference_identities);
                let used =
                    references.filter(|(it, _)| it.template().code_kind() == self.code_kind());
                used.fold(all.and(bind), |all, (_, identity)| {
                    all.and_bytes(&identity.0.to_le_bytes())
                })
            }),
            Code::Passes(passes) => {
                passes.iter().fold(start, |all, pass| all.and(self.encode_pass(pass)))
            }
        }
    }

    fn encode_scratch(&self, Scratch { name, typed, shape, zeroed, format }: &Scratch) -> Encoded {
        let typed = match *typed {
            Typed::Variable(slot) => Typed::Variable(self.scope.visible_before(slot)),
            Typed::Fixed(_) => typed.clone(),
        };
        Encoded(record(
            format.map_or("Scratch", |format| format.name),
            &[("name", name), ("typed", &typed), ("shape", shape), ("zeroed", zeroed)],
        ))
    }

    fn encode_bound(&self, bound: &Bound) -> Encoded {
        match bound {
            Bound::Values(values) => tuple("Values", &[values]),
            Bound::Sampler(sampler) => tuple("", &[sampler]),
            &Bound::Buffer(position) => {
                let before = self.operation.tensors().iter().take(position);
                let added = before.filter(|arg| !self.signature().has_argument(&arg.name));
                tuple("Buffer", &[&(position - added.count())])
            }
        }
    }

    fn encode_pass(&self, pass: &Pass) -> Encoded {
        let Pass { source, entry, workgroups, repeat, control, bind, call } = pass;
        let bound = |bound| self.encode_bound(bound);
        let bind = map(bind.iter().map(|(key, entry)| (key.as_str(), bound(entry))));
        let mut common = tuple("", &[&source.fingerprint(), entry, workgroups, repeat, &bind]);
        if !control.is_plain() {
            let loops = map(control.loops.iter().map(|(slot, it)| (self.scope.name(*slot), it)));
            let buffer = |position| self.encode_bound(&Bound::Buffer(position));
            let swap = Vec::from_iter(control.swap.into_iter().flatten().map(buffer));
            common = tuple("", &[&common, &loops, &swap, &control.indirect.map(buffer)]);
        }
        let Some(CCall { arguments, workgroup_size: [x, y, z], shared_bytes, options }) = call
        else {
            return common;
        };
        let arguments = Vec::from_iter(arguments.iter().map(bound));
        tuple("", &[&common, &arguments, x, y, z, shared_bytes, options])
    }
}
