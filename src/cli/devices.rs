//! `kernelyard devices`.

use indicatif::BinaryBytes;
use kernelyard::{DeviceInfo, DeviceKind, Error, Result, Runtime};
use serde_json::json;

use crate::output;

pub fn execute(runtime: &Runtime, json: bool) -> Result<()> {
    let mut missing = Vec::from_iter(runtime.missing_drivers().iter().map(Error::to_string));
    let mut libraries = Vec::new();
    for device in runtime.devices() {
        for library in device.libraries() {
            match library {
                Ok(found) => libraries.push(format!("{}: {found}", device.name)),
                Err(error) => missing.push(format!("{}: {error}", device.name)),
            }
        }
    }
    if json {
        let (devices, standby) = (runtime.devices(), runtime.standby_devices());
        return output::print_json(
            &json!({ "devices": devices, "standby": standby, "libraries": libraries, "missing": missing }),
        );
    }
    let mut text = table(runtime.devices());
    if !runtime.standby_devices().is_empty() {
        text += "\n\nUsed only when named, or for a kernel that runs nowhere else:\n";
        text += &table(runtime.standby_devices());
    }
    if !libraries.is_empty() {
        text += &format!("\n\nLibraries:\n{}", libraries.join("\n"));
    }
    if !missing.is_empty() {
        text += &format!("\n\nNot available:\n{}", missing.join("\n"));
    }
    output::print(&text)
}

fn table(devices: &[DeviceInfo]) -> String {
    let row = |device: &DeviceInfo| {
        let largest = BinaryBytes(device.limits.max_tensor_bytes).to_string();
        [
            device.name.clone(),
            device.kind.to_string(),
            device.model.clone(),
            device.driver.clone(),
            if device.timestamps { "device clock" } else { "host clock" }.into(),
            if device.kind == DeviceKind::Cpu { "-".into() } else { largest },
            output::list(&device.features),
        ]
    };
    let headings = ["name", "kind", "model", "driver", "timed by", ">largest tensor", "features"];
    output::columns(headings, devices.iter().map(row)).trim_end().into()
}
