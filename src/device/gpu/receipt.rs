//! What a submit sends back besides its results: a mark that it ran, and its orders' alarms.
//!
//! A driver may drop a submit and still signal it, which leaves every buffer as it was.

use wgpu::BufferUsages;
use wgpu::util::{BufferInitDescriptor, DeviceExt};

use super::alarm::{self, Words};

/// Orders with an alarm in one batch.
const CAPACITY: usize = 63;

/// A receipt is given the one that it does not have.
const MARKS: [u32; 2] = [0x6b79_7264, 0x9486_8d9b];

/// The receipts that no batch has.
pub(super) struct Receipts {
    marks: wgpu::Buffer,
    alarm: wgpu::Buffer,
    spare: Vec<Receipt>,
}

pub(super) struct Receipt {
    /// The mark, and then each alarm, in slots of an alarm's size.
    pub buffer: wgpu::Buffer,
    marks: wgpu::Buffer,
    alarm: wgpu::Buffer,
    mark: usize,
    alarms: usize,
}

impl Receipts {
    pub fn new(device: &wgpu::Device, alarm: wgpu::Buffer) -> Self {
        let (contents, usage) = (bytemuck::cast_slice(&MARKS), BufferUsages::COPY_SRC);
        let marks =
            device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage });
        Self { marks, alarm, spare: Vec::new() }
    }

    pub fn take(&mut self, device: &wgpu::Device) -> Receipt {
        self.spare.pop().unwrap_or_else(|| {
            let buffer = device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: (CAPACITY as u64 + 1) * alarm::BYTES,
                usage: BufferUsages::MAP_READ | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            });
            Receipt {
                buffer,
                marks: self.marks.clone(),
                alarm: self.alarm.clone(),
                mark: 0,
                alarms: 0,
            }
        })
    }

    /// Takes back one that has its mark.
    pub fn give_back(&mut self, receipt: Receipt) {
        receipt.buffer.unmap();
        self.spare.push(Receipt { mark: 1 - receipt.mark, alarms: 0, ..receipt });
    }
}

impl Receipt {
    pub fn is_full(&self) -> bool {
        self.alarms == CAPACITY
    }

    /// Has the alarm moved into a slot, and returns which.
    pub fn collect(&mut self, encoder: &mut wgpu::CommandEncoder) -> usize {
        self.alarms += 1;
        let start = self.alarms as u64 * alarm::BYTES;
        encoder.copy_buffer_to_buffer(&self.alarm, 0, &self.buffer, start, alarm::BYTES);
        encoder.clear_buffer(&self.alarm, 0, None);
        self.alarms
    }

    /// A batch's last command.
    pub fn sign(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.marks, 4 * self.mark as u64, &self.buffer, 0, 4);
    }

    pub fn is_signed(&self) -> bool {
        self.slot(0).is_some_and(|[mark, ..]| mark == MARKS[self.mark])
    }

    /// Nothing, if the buffer is not mapped.
    pub fn slot(&self, index: usize) -> Option<Words> {
        let start = index as u64 * alarm::BYTES;
        let bytes = self.buffer.get_mapped_range(start..start + alarm::BYTES).ok()?;
        Some(bytemuck::pod_read_unaligned(&bytes))
    }
}
