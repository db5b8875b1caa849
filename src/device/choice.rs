//! Which of the machine's devices a runtime uses. A card may be listed by several APIs, and is used
//! through one. Its other APIs are on standby.

use crate::kernel::{Backend, DeviceInfo, DeviceKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    InUse,
    Standby,
    Unused,
}

/// The role of each device, given the names that are wanted. Of a card's APIs, one that `is_tuned`
/// is preferred.
pub(super) fn roles(
    devices: &[&DeviceInfo],
    wanted: &[String],
    is_tuned: impl Fn(&DeviceInfo) -> bool,
) -> Vec<Role> {
    let is_named = |device: &DeviceInfo| wanted.iter().any(|name| device.is_named(name));
    let is_selected = |device: &DeviceInfo| {
        if wanted.is_empty() {
            is_default(device)
        } else {
            wanted.iter().any(|it| selects(it, device))
        }
    };
    let rank = |device: &DeviceInfo| (!is_named(device), !is_tuned(device), preference(device));
    let role = |&device: &&DeviceInfo| {
        let is_outranked = devices.iter().any(|other| {
            may_be_same_card(device, other) && is_selected(other) && rank(other) < rank(device)
        });
        if is_named(device) || (is_selected(device) && !is_outranked) {
            Role::InUse
        } else if wanted.is_empty() || wanted.iter().any(|name| device.matches_name(name)) {
            Role::Standby
        } else {
            Role::Unused
        }
    };
    devices.iter().map(role).collect()
}

/// Whether a name could put this device in use.
pub(super) fn selects(name: &str, device: &DeviceInfo) -> bool {
    let is_whole_target = name.eq_ignore_ascii_case(&device.target.to_string());
    device.matches_name(name) && (!is_whole_target || is_default(device))
}

/// Whether it may be used without being asked for.
fn is_default(device: &DeviceInfo) -> bool {
    device.backend != Backend::OpenCl || device.kind != DeviceKind::SoftwareGpu
}

/// The lowest is preferred.
fn preference(device: &DeviceInfo) -> u8 {
    match device.backend {
        Backend::Cuda => 0,
        Backend::OpenCl => 2,
        _ => 1,
    }
}

/// Where a driver gives no address, the model decides. OpenCL's drivers name models in their own
/// way, so there any card could be the one.
fn may_be_same_card(a: &DeviceInfo, b: &DeviceInfo) -> bool {
    let is_card = |it: &DeviceInfo| !matches!(it.kind, DeviceKind::Cpu | DeviceKind::SoftwareGpu);
    if a.pci_address.is_some() && b.pci_address.is_some() {
        return a.shares_card_with(b);
    }
    is_card(a)
        && is_card(b)
        && a.backend != b.backend
        && (a.model == b.model || a.backend == Backend::OpenCl || b.backend == Backend::OpenCl)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(name: &str, backend: Backend, model: &str, address: Option<&str>) -> DeviceInfo {
        let kind =
            if model == "software" { DeviceKind::SoftwareGpu } else { DeviceKind::DiscreteGpu };
        let mut device = DeviceInfo::new(name, kind);
        (device.backend, device.target) = (backend, crate::kernel::Target::Gpu);
        (device.model, device.pci_address) = (model.into(), address.map(Into::into));
        device
    }

    /// The CPU, a card with all three APIs, another that has no CUDA, and OpenCL on the CPU.
    fn machine() -> Vec<DeviceInfo> {
        vec![
            DeviceInfo::new("cpu", DeviceKind::Cpu),
            device("cuda0", Backend::Cuda, "green", Some("0000:01:00.0")),
            device("gpu0", Backend::Vulkan, "green", Some("0000:01:00.0")),
            device("gpu1", Backend::Vulkan, "red", Some("0000:02:00.0")),
            device("opencl0", Backend::OpenCl, "green", Some("0000:01:00.0")),
            device("opencl1", Backend::OpenCl, "gfx", None),
            device("opencl2", Backend::OpenCl, "software", None),
        ]
    }

    /// The names of the devices in use, and in brackets those on standby.
    fn chosen(devices: &[DeviceInfo], wanted: &[&str], tuned: &[&str]) -> String {
        let wanted = Vec::from_iter(wanted.iter().map(|&name| name.into()));
        let roles = roles(&Vec::from_iter(devices), &wanted, |it| tuned.contains(&&*it.name));
        let names = devices.iter().zip(roles).filter_map(|(device, role)| match role {
            Role::InUse => Some(device.name.clone()),
            Role::Standby => Some(format!("({})", device.name)),
            Role::Unused => None,
        });
        Vec::from_iter(names).join(" ")
    }

    #[test]
    fn a_named_device_or_api_is_used_with_nothing_on_standby() {
        for (wanted, expected) in [
            (&["gpu0"][..], "gpu0"),
            (&["CUDA", "cpu"], "cpu cuda0"),
            (&["opencl"], "opencl0 opencl1 opencl2"),
            (&["cuda0", "gpu0"], "cuda0 gpu0"),
        ] {
            assert_eq!(chosen(&machine(), wanted, &[]), expected);
        }
    }

    #[test]
    fn a_card_whose_api_is_named_is_not_used_again_for_gpu() {
        let expected = "(cuda0) (gpu0) gpu1 opencl0 (opencl1) (opencl2)";
        assert_eq!(chosen(&machine(), &["gpu", "opencl0"], &[]), expected);
    }

    #[test]
    fn a_card_is_used_through_the_api_that_it_is_tuned_for() {
        assert_eq!(chosen(&machine(), &["green"], &["gpu0"]), "(cuda0) gpu0 (opencl0)");
        assert_eq!(chosen(&machine(), &["green"], &["cuda0"]), "cuda0 (gpu0) (opencl0)");
    }

    #[test]
    fn each_card_is_used_once_through_its_preferred_api() {
        let each_card = "cuda0 (gpu0) gpu1 (opencl0) (opencl1) (opencl2)";
        assert_eq!(chosen(&machine(), &["gpu"], &[]), each_card);
        assert_eq!(chosen(&machine(), &[], &[]), format!("cpu {each_card}"));
        assert_eq!(chosen(&machine(), &["0000:01:00.0"], &[]), "cuda0 (gpu0) (opencl0)");
        assert_eq!(chosen(&machine()[4..], &["gpu"], &[]), "opencl0 opencl1 (opencl2)");
    }
}
