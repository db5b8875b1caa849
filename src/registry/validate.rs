//! Validates an edited reference before it is loaded. A reference serves without a trial, so a
//! fault in it would otherwise reach jobs.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::kernel::shader;
use crate::kernel::{ComputeKernel, DeviceInfo, Implementations, KernelDescriptor, Point, Problem};
use crate::route::Routes;

/// How many random problems are checked, and how many of those that have routes.
const RANDOM_PROBLEMS: usize = 4;
const MAX_PROBLEMS_IN_USE: usize = 16;

/// Fails if a reference is invalid, or if the edit leaves a problem in use with no reference that
/// can run it.
pub(super) fn references(
    edited: &Implementations,
    earlier: Option<&Implementations>,
    routes: &Routes,
    devices: &[DeviceInfo],
) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    let drawn = (0..RANDOM_PROBLEMS)
        .filter_map(|_| Problem::draw(&edited.operation, &mut random, |_| 64).ok());
    for problem in drawn {
        for (_, kernel, device) in default_variants(edited, &problem, devices) {
            let shaders = match kernel {
                Err(error) if error.kind() == ErrorKind::Call => continue,
                kernel => shader::shaders(&kernel?)?,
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
    let spread = in_use.iter().step_by(in_use.len().div_ceil(MAX_PROBLEMS_IN_USE).max(1));
    for problem in spread.chain(in_use.last()) {
        if let Err(error) = check_servable(edited, problem, devices)
            && check_servable(earlier, problem, devices).is_ok()
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Fails unless some reference accepts the problem, and all that accept it can be launched.
fn check_servable(all: &Implementations, problem: &Problem, devices: &[DeviceInfo]) -> Result<()> {
    let (mut is_served, mut reasons) = (false, String::new());
    for (reference, kernel, device) in default_variants(all, problem, devices) {
        let context =
            || format!("{}: {} cannot run {problem}", reference.file(), reference.template());
        match kernel {
            Err(error) if error.kind() == ErrorKind::Call => {
                reasons += &format!("\n  {}: {error}", context())
            }
            kernel => {
                let launch = kernel.and_then(|kernel| shader::dry_run(&kernel, &device.limits));
                launch.map_err(|error| error.at(context()))?;
                is_served = true;
            }
        }
    }
    if !is_served {
        return Err(Error::kernel(format!("no reference would serve {problem}{reasons}")));
    }
    Ok(())
}

/// Each reference at its defaults, on each device of its target.
fn default_variants<'a>(
    all: &'a Implementations,
    problem: &'a Problem,
    devices: &'a [DeviceInfo],
) -> impl Iterator<Item = (&'a KernelDescriptor, Result<ComputeKernel>, &'a DeviceInfo)> {
    all.references.iter().flat_map(move |reference| {
        let template = reference.template();
        let matching = devices.iter().filter(move |device| template.is_for(device, devices));
        matching
            .map(move |device| (reference, template.at(Point::DEFAULT, problem, device), device))
    })
}
