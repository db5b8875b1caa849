//! The functions and numbers of cudnn_graph.h, in which everything is a descriptor with attributes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};

use crate::library::{Handle, functions};

type Status = c_int;

/// `cudnnBackendDescriptorType_t`.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Kind {
    Pointwise = 0,
    Convolution = 1,
    Engine = 2,
    EngineConfig = 3,
    Heuristics = 4,
    Plan = 5,
    KnobChoice = 7,
    ConvolutionForward = 10,
    PointwiseOperation = 13,
    Graph = 15,
    VariantPack = 16,
    Tensor = 17,
    Product = 18,
    ProductOperation = 19,
    Reduction = 21,
    ReductionOperation = 22,
}

/// The number of an attribute, and that of its elements' type. `T` is such an element.
pub(super) struct Attribute<T>(c_int, c_int, std::marker::PhantomData<T>);

/// One whose elements are descriptors.
pub(super) type Part = Attribute<Handle>;

macro_rules! attributes {
    ($($type:ty = $code:literal { $($name:ident = $number:literal),* $(,)? })*) => {$($(
        pub(super) const $name: Attribute<$type> = Attribute($number, $code, std::marker::PhantomData);
    )*)*};
}

attributes! {
    Handle = 0 { PLAN_HANDLE = 400, GRAPH_HANDLE = 800 }
    c_int = 1 {
        POINTWISE_COMPUTE_TYPE = 1, CONVOLUTION_COMPUTE_TYPE = 100, TENSOR_TYPE = 901,
        PRODUCT_COMPUTE_TYPE = 1500, REDUCTION_COMPUTE_TYPE = 1601,
    }
    bool = 2 { TENSOR_IS_VIRTUAL = 907, TENSOR_IS_BY_VALUE = 908 }
    i64 = 3 {
        CONVOLUTION_DILATIONS = 102, CONVOLUTION_STRIDES = 103, CONVOLUTION_POST_PADDINGS = 104,
        CONVOLUTION_PRE_PADDINGS = 105, CONVOLUTION_AXES = 106, PLAN_WORKSPACE_BYTES = 402,
        KNOB_VALUE = 601, TENSOR_ALIGNMENT = 900, TENSOR_SHAPE = 902, TENSOR_STRIDES = 903,
        TENSOR_ID = 906, PACK_IDS = 1000, ENGINE_INDEX = 1301, POINTWISE_AXIS = 9,
    }
    f32 = 4 { FORWARD_ALPHA = 700, FORWARD_BETA = 701 }
    u64 = 6 { PACK_ADDRESSES = 1001, PACK_WORKSPACE = 1003 }
    c_int = 7 { CONVOLUTION_MODE = 101 }
    c_int = 8 { HEURISTICS_MODE = 200 }
    c_int = 9 { KNOB_TYPE = 600 }
    c_int = 11 { ENGINE_NUMERICAL_NOTES = 1303 }
    c_int = 14 { POINTWISE_MODE = 0 }
    Handle = 15 {
        HEURISTICS_GRAPH = 201, HEURISTICS_RESULTS = 202, CONFIG_ENGINE = 300, CONFIG_KNOBS = 302,
        PLAN_CONFIG = 401, FORWARD_CONVOLUTION = 702, FORWARD_WEIGHT = 703, FORWARD_X = 704,
        FORWARD_Y = 705, GRAPH_OPERATIONS = 801, ENGINE_GRAPH = 1300,
        POINTWISE_HOW = 750, POINTWISE_X = 751, POINTWISE_B = 752, POINTWISE_Y = 753, POINTWISE_T = 758,
        PRODUCT_A = 1520, PRODUCT_B = 1521, PRODUCT_C = 1522, PRODUCT_HOW = 1523,
        REDUCTION_X = 1610, REDUCTION_Y = 1611, REDUCTION_HOW = 1612,
    }
    c_int = 18 { REDUCTION_OPERATOR = 1600 }
    c_int = 19 { ENGINE_BEHAVIOR_NOTES = 1305 }
}

functions!(Functions {
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnGetErrorString(status: Status) -> *const c_char;
    fn cudnnCreate(handle: &mut Handle) -> Status;
    fn cudnnDestroy(handle: Handle) -> Status;
    fn cudnnSetStream(handle: Handle, stream: Handle) -> Status;
    fn cudnnBackendCreateDescriptor(kind: Kind, descriptor: &mut Handle) -> Status;
    fn cudnnBackendDestroyDescriptor(descriptor: Handle) -> Status;
    fn cudnnBackendFinalize(descriptor: Handle) -> Status;
    fn cudnnBackendSetAttribute(
        descriptor: Handle, attribute: c_int, element: c_int, count: i64, values: *const c_void,
    ) -> Status;
    fn cudnnBackendGetAttribute(
        descriptor: Handle, attribute: c_int, element: c_int, room: i64, count: &mut i64,
        values: *mut c_void,
    ) -> Status;
    fn cudnnBackendExecute(handle: Handle, plan: Handle, pack: Handle) -> Status;
});

impl Functions {
    /// `action` says what was being done, as in "starting it".
    pub fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let name = unsafe { CStr::from_ptr(self.cudnnGetErrorString(status)) };
        Err(Error::kernel(format!("{action} failed with {}", name.to_string_lossy())))
    }
}

pub(super) struct Descriptor {
    functions: Arc<Functions>,
    pub handle: Handle,
    /// Those that it refers to, which must outlive it.
    parts: Vec<Arc<Descriptor>>,
}

impl Descriptor {
    pub fn new(functions: &Arc<Functions>, kind: Kind) -> Result<Self> {
        let mut handle = Handle::NULL;
        // SAFETY: it only allocates.
        let status = unsafe { functions.cudnnBackendCreateDescriptor(kind, &mut handle) };
        functions.check("making a descriptor", status)?;
        Ok(Self { functions: functions.clone(), handle, parts: Vec::new() })
    }

    pub fn with<T>(
        self,
        Attribute(number, element, _): Attribute<T>,
        values: &[T],
    ) -> Result<Self> {
        let (cudnn, count) = (&self.functions, values.len() as i64);
        // SAFETY: the attribute's elements are `T`s, which it copies.
        let status = unsafe {
            cudnn.cudnnBackendSetAttribute(
                self.handle,
                number,
                element,
                count,
                values.as_ptr().cast(),
            )
        };
        cudnn.check("describing the call", status).map(|()| self)
    }

    pub fn with_parts(mut self, attribute: Part, parts: &[Arc<Self>]) -> Result<Self> {
        self.parts.extend_from_slice(parts);
        self.with(attribute, &Vec::from_iter(parts.iter().map(|part| part.handle)))
    }

    /// Makes it usable. This is when the library checks it, and refuses what it cannot do.
    pub fn finish(self) -> Result<Arc<Self>> {
        // SAFETY: its parts are alive.
        let status = unsafe { self.functions.cudnnBackendFinalize(self.handle) };
        self.functions.check("preparing the call", status).map(|()| Arc::new(self))
    }

    pub fn get<T: Copy + Default>(&self, attribute: Attribute<T>) -> Result<T> {
        let mut value = [T::default()];
        self.fill(&attribute, &mut value).map(|_| value[0])
    }

    /// The first elements of an attribute, up to a limit.
    pub fn list(&self, attribute: Attribute<c_int>, limit: usize) -> Result<Vec<c_int>> {
        let mut values = vec![0; limit];
        let count = self.fill(&attribute, &mut values)?;
        values.truncate(count);
        Ok(values)
    }

    /// Likewise for an attribute whose elements are descriptors of this kind.
    pub fn parts(&self, attribute: Part, kind: Kind, limit: usize) -> Result<Vec<Self>> {
        let parts = (0..limit).map(|_| Self::new(&self.functions, kind));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let mut handles = Vec::from_iter(parts.iter().map(|part| part.handle));
        parts.truncate(self.fill(&attribute, &mut handles)?);
        Ok(parts)
    }

    /// How many elements an attribute has.
    pub fn count<T>(&self, attribute: Attribute<T>) -> Result<usize> {
        self.fill(&attribute, &mut [])
    }

    fn fill<T>(
        &self,
        &Attribute(number, element, _): &Attribute<T>,
        to: &mut [T],
    ) -> Result<usize> {
        let (cudnn, room, mut count) = (&self.functions, to.len() as i64, 0);
        let to = if to.is_empty() { null_mut() } else { to.as_mut_ptr().cast() };
        // SAFETY: the attribute's elements are `T`s, and it writes no more than there is room for.
        let status = unsafe {
            cudnn.cudnnBackendGetAttribute(self.handle, number, element, room, &mut count, to)
        };
        cudnn.check("reading a descriptor", status).map(|()| count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: whatever refers to it also holds it, so nothing does any more.
        unsafe { self.functions.cudnnBackendDestroyDescriptor(self.handle) };
    }
}
