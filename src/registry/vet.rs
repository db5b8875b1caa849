//! An edited reference serves with no trial, so what would stop it must show before it is taken.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{ComputeKernel, DeviceInfo, Implementations, KernelDescriptor, Point, Problem};
use crate::message::Routes;

/// Problems that are drawn, and the most of those in use that are tried.
const DRAWN: usize = 4;
const IN_USE: usize = 16;

/// Fails if a reference has a fault, or if a problem in use that could be served no longer can.
pub(super) fn references(
    edited: &Implementations,
    earlier: Option<&Implementations>,
    routes: &Routes,
    devices: &[DeviceInfo],
) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    let drawn =
        (0..DRAWN).filter_map(|_| Problem::draw(&edited.operation, &mut random, |_| 64).ok());
    for problem in drawn {
        for (_, kernel, device) in first_kernels(edited, &problem, devices) {
            let shaders = match kernel {
                Err(error) if error.kind() == ErrorKind::Call => continue,
                kernel => kernel?.shaders()?,
            };
            shaders.iter().try_for_each(|shader| shader.check_limits(&device.limits))?;
        }
    }

    let Some(earlier) = earlier else { return Ok(()) };
    let in_use = routes.iter().map(|route| route.key().clone());
    let mut in_use = Vec::from_iter(
        in_use.filter(|problem| Arc::ptr_eq(problem.operation(), &edited.operation)),
    );
    in_use.sort_by_key(Problem::bytes);
    let spread = in_use.iter().step_by(in_use.len().div_ceil(IN_USE).max(1));
    for problem in spread.chain(in_use.last()) {
        if let Err(error) = serves(edited, problem, devices)
            && serves(earlier, problem, devices).is_ok()
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Whether some reference is meant for a problem, and each that is can be launched.
fn serves(all: &Implementations, problem: &Problem, devices: &[DeviceInfo]) -> Result<()> {
    let (mut is_served, mut excuses) = (false, String::new());
    for (reference, kernel, device) in first_kernels(all, problem, devices) {
        let place =
            || format!("{}: {} cannot run {problem}", reference.file(), reference.template());
        match kernel {
            Err(error) if error.kind() == ErrorKind::Call => {
                excuses += &format!("\n  {}: {error}", place())
            }
            kernel => {
                let launch = kernel.and_then(|kernel| kernel.dry_run(&device.limits));
                launch.map_err(|error| error.at(place()))?;
                is_served = true;
            }
        }
    }
    is_served
        .then_some(())
        .ok_or_else(|| Error::kernel(format!("no reference would serve {problem}{excuses}")))
}

/// Each reference at its defaults, on each device of its target.
fn first_kernels<'a>(
    all: &'a Implementations,
    problem: &'a Problem,
    devices: &'a [DeviceInfo],
) -> impl Iterator<Item = (&'a KernelDescriptor, Result<ComputeKernel>, &'a DeviceInfo)> {
    all.references.iter().flat_map(move |reference| {
        let template = reference.template();
        let own = devices.iter().filter(|device| device.target == template.target());
        own.map(move |device| (reference, template.at(Point::DEFAULT, problem, device), device))
    })
}
