//! Device actors: a thread for each device, which owns its queue, kernels and memory.

mod actor;
mod choice;
mod cpu;
mod listing;
mod relay;
mod status;

use std::sync::Arc;

use kernelyard_wgpu::Application;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::kernel::DeviceInfo;
use crate::packed::PackedMemory;
use crate::profile::OpenProfile;
use crate::settings::Mode;
use choice::Role;
use listing::Listing;

pub(crate) use actor::{ActorReport, CompilePools, DeviceActor};
pub(crate) use kernelyard_core::device::{ActorLoop, Device, Progress, Reopener};
pub(crate) use relay::{Duty, Relay};
pub(crate) use status::ActorStatus;

/// A runtime's devices: the CPU, the other devices in use, and then those on standby.
pub(crate) struct Selection {
    pub devices: Vec<Selected>,
    /// Why an API, or one of its devices, is not available.
    pub missing: Vec<Error>,
    /// The memory in the CPU's packed copies of weights.
    pub packed: Arc<PackedMemory>,
}

pub(crate) struct Selected {
    pub info: DeviceInfo,
    pub opener: Reopener,
    /// A device on standby is not opened until it has work.
    pub opened: Option<Box<dyn Device>>,
}

impl From<Box<dyn Device>> for Selected {
    fn from(device: Box<dyn Device>) -> Self {
        Self { info: device.info().clone(), opener: device.reopener(), opened: Some(device) }
    }
}

/// Opens the devices that the settings ask for. An application's device takes the place of wgpu's.
pub(crate) fn open(
    config: &Config,
    application: Option<&Application>,
    profile: &OpenProfile,
) -> Result<Selection> {
    let wanted = &config.devices.wanted;
    let mut listing = Listing::new(config, application)?;
    listing.check_names(wanted)?;
    let is_tuned =
        |device: &DeviceInfo| config.selector.mode == Mode::Frozen && profile.has_entries(device);
    loop {
        let infos = Vec::from_iter(listing.devices.iter().map(|device| &device.info));
        let mut roles = choice::roles(&infos, wanted, is_tuned);
        // A job on the CPU between two on the application's queue would make that wait for the GPU.
        if application.is_some() && wanted.is_empty() {
            roles[0] = Role::Standby;
        }
        let mut in_use = (0..roles.len()).filter(|&index| roles[index] == Role::InUse);
        let Some(next) = in_use.find(|&index| listing.devices[index].opened.is_none()) else {
            return Ok(select(listing, roles));
        };
        // Another API of the card takes its place, unless this one was asked for.
        let has_substitute = !wanted.iter().any(|name| infos[next].is_named(name))
            && infos.iter().any(|other| other.shares_card_with(infos[next]));
        let device = &mut listing.devices[next];
        match (device.opener)() {
            Ok(opened) => device.opened = Some(opened),
            Err(error)
                if device.info.name != cpu::NAME
                    && application.is_none()
                    && (wanted.is_empty() || has_substitute) =>
            {
                tracing::warn!("going on without a GPU: {error}");
                listing.devices.remove(next);
                listing.missing.push(error);
            }
            Err(error) => return Err(error),
        }
    }
}

fn select(Listing { devices, missing, packed }: Listing, roles: Vec<Role>) -> Selection {
    let mut kept = Vec::new();
    for (mut device, role) in devices.into_iter().zip(roles) {
        if role != Role::Unused {
            device.info.is_standby = role == Role::Standby;
            kept.push(device);
        }
    }
    kept.sort_by_key(|device| device.info.is_standby);
    Selection { devices: kept, missing, packed }
}
