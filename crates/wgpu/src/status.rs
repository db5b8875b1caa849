//! What a submit sends back besides its results: a marker that proves it ran, and its orders' error
//! flags.
//!
//! The marker is needed because a driver may drop a submit and still signal that it has completed.

use wgpu::BufferUsages;
use wgpu::util::{BufferInitDescriptor, DeviceExt};

use kernelyard_shader::FlagWords;

pub(super) const FLAG_BYTES: u64 = size_of::<FlagWords>() as u64;

/// How many orders in one batch can report error flags.
const MAX_SLOTS: usize = 63;

/// A buffer alternates between these, so the marker from its previous use cannot pass for a new
/// one.
const MARKERS: [u32; 2] = [0x6b79_7264, 0x9486_8d9b];

/// The status buffers that are not in use.
pub(super) struct StatusPool {
    markers: wgpu::Buffer,
    flags: wgpu::Buffer,
    spare: Vec<StatusBuffer>,
}

pub(super) struct StatusBuffer {
    /// Equal slots: the first holds the marker, and each of the others one order's error flags.
    pub buffer: wgpu::Buffer,
    /// Whether its batch writes it and reads it back.
    pub is_used: bool,
    markers: wgpu::Buffer,
    flags: wgpu::Buffer,
    marker: usize,
    used_slots: usize,
}

impl StatusPool {
    pub fn new(device: &wgpu::Device, flags: wgpu::Buffer) -> Self {
        let (contents, usage) = (bytemuck::cast_slice(&MARKERS), BufferUsages::COPY_SRC);
        let markers =
            device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage });
        Self { markers, flags, spare: Vec::new() }
    }

    pub fn acquire(&mut self, device: &wgpu::Device) -> StatusBuffer {
        self.spare.pop().unwrap_or_else(|| {
            let buffer = device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: (MAX_SLOTS as u64 + 1) * FLAG_BYTES,
                usage: BufferUsages::MAP_READ | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            });
            StatusBuffer {
                buffer,
                is_used: true,
                markers: self.markers.clone(),
                flags: self.flags.clone(),
                marker: 0,
                used_slots: 0,
            }
        })
    }

    /// Takes back a buffer whose marker was written, or that was not used.
    pub fn release(&mut self, status: StatusBuffer) {
        if !status.is_used {
            return self.spare.push(StatusBuffer { is_used: true, ..status });
        }
        status.buffer.unmap();
        self.spare.push(StatusBuffer { marker: 1 - status.marker, used_slots: 0, ..status });
    }
}

impl StatusBuffer {
    pub fn is_full(&self) -> bool {
        self.used_slots == MAX_SLOTS
    }

    pub fn has_flags(&self) -> bool {
        self.used_slots > 0
    }

    /// Records commands that copy the error flags into the next slot and clear them. Returns the
    /// slot.
    pub fn copy_flags(&mut self, encoder: &mut wgpu::CommandEncoder) -> usize {
        self.used_slots += 1;
        let start = self.used_slots as u64 * FLAG_BYTES;
        encoder.copy_buffer_to_buffer(&self.flags, 0, &self.buffer, start, FLAG_BYTES);
        encoder.clear_buffer(&self.flags, 0, None);
        self.used_slots
    }

    /// This must be the batch's last command.
    pub fn write_marker(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.markers, 4 * self.marker as u64, &self.buffer, 0, 4);
    }

    pub fn has_marker(&self) -> bool {
        self.slot(0).is_some_and(|[marker, ..]| marker == MARKERS[self.marker])
    }

    /// A slot's contents, or `None` if the buffer is not mapped.
    pub fn slot(&self, index: usize) -> Option<FlagWords> {
        let start = index as u64 * FLAG_BYTES;
        let bytes = self.buffer.get_mapped_range(start..start + FLAG_BYTES).ok()?;
        Some(bytemuck::pod_read_unaligned(&bytes))
    }
}
