//! `kernelyard devices`.

use indicatif::BinaryBytes;
use kernelyard::{DeviceInfo, DeviceKind, Result, Runtime};
use serde_json::json;

use crate::output;

pub fn execute(runtime: &Runtime, json: bool) -> Result<()> {
    if json {
        return output::print_json(&json!({ "devices": runtime.devices() }));
    }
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
    output::print(&output::columns(headings, runtime.devices().iter().map(row)))
}
